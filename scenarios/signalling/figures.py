"""The scenario's figures."""

from collections import Counter
from typing import Any

from simledger import Recording
from simledger.scenarios.signalling.events import CANDIDATES, OBJECTS, RoundPlayed
from simledger.scenarios.signalling.measures import ROLLING, rolling_accuracy
from simledger.scenarios.signalling.state import SPAN, codes_of, uses_in


def accuracy(run: Recording) -> Any:
    """The share of successes in the last 15 rounds. The dashed line is chance."""
    import altair as alt

    rounds = _rounds(run)
    shares = rolling_accuracy([each.success for each in rounds])
    first = len(rounds) - len(shares) + 1
    rows = [{"round": number, "accuracy": share} for number, share in enumerate(shares, first)]
    line = (
        alt.Chart({"values": rows})
        .mark_line(point=len(rows) == 1)
        .encode(
            alt.X("round:Q", title="Round").scale(zero=True).axis(format="d", tickMinStep=1),
            alt.Y("accuracy:Q", title=f"Accuracy over {ROLLING} rounds").scale(domain=(0, 1)),
        )
    )
    chance = alt.Chart({"values": [{"accuracy": 1 / CANDIDATES}]}).encode(y="accuracy:Q")
    return line + chance.mark_rule(strokeDash=(4, 4), color="grey")


def lexicon(run: Recording) -> Any:
    """The messages sent for each object in the last 50 rounds. A cell's number counts them."""
    import altair as alt

    uses = uses_in(_rounds(run)[-SPAN:])
    totals, codes = Counter(target for target, _ in uses), codes_of(uses)
    rows = [
        {"object": _spaced(name), "message": sent, "count": count, "share": count / totals[name]}
        for (name, sent), count in Counter(uses).items()
    ]
    # In the order of their objects, so that a settled language is a diagonal.
    leading = [codes[name] for name in OBJECTS if name in codes]
    messages = list(dict.fromkeys([*leading, *sorted(sent for _, sent in uses)]))
    column = 12 + 8 * max(3, run.started.config["length"])  # pixels, to fit a message
    cells = alt.Chart({"values": rows}, width=alt.Step(column), height=alt.Step(28)).encode(
        alt.X("message:N", title="Message").scale(domain=messages).axis(labelAngle=0),
        alt.Y("object:N", title="Object").scale(domain=list(map(_spaced, OBJECTS))),
    )
    share = alt.Color("share:Q", title=["Share of the", "object's rounds"]).scale(domain=(0, 1))
    ink = alt.when(alt.datum.share > 0.55).then(alt.value("black")).otherwise(alt.value("white"))
    return cells.mark_rect().encode(share) + cells.mark_text().encode(text="count:Q", color=ink)


def _rounds(run: Recording) -> list[RoundPlayed]:
    return [record.data for record in run.events(RoundPlayed)]


def _spaced(name: str) -> str:
    return name.replace("_", " ")
