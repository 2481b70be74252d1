"""The paper's figures, with trust and mood. Each adviser keeps one colour throughout."""

from typing import TYPE_CHECKING, Any

from simledger import Recording, Trust
from simledger.scenarios.latent.advisers import ADVISERS
from simledger.scenarios.latent.events import StepRemembered
from simledger.scenarios.latent.measures import Measures
from simledger.scenarios.latent.world import World

if TYPE_CHECKING:
    from altair import Chart, Color, TopLevelMixin, X

Rows = list[dict[str, Any]]


def pca(run: Recording) -> "TopLevelMixin":
    """The path of each adviser's z in the plane of most variance, from a ring to a dot."""
    import altair as alt

    series = _series(run)
    rows = [
        {"adviser": adviser, "update": update, "x": x, "y": y, "last": update == len(trail["pc1"])}
        for adviser, trail in series["latents"].items()
        for update, (x, y) in enumerate(zip(trail["pc1"], trail["pc2"], strict=True), 1)
    ]
    first, second = (f"{share:.0%} of variance" for share in series["pca_variance"])
    plane = alt.Chart({"values": rows}, width=380, height=340).encode(
        alt.X("x:Q", title=f"First component ({first})"),
        alt.Y("y:Q", title=f"Second component ({second})"),
        _by_adviser(),
    )
    return alt.layer(
        plane.mark_line(strokeWidth=1, opacity=0.6).encode(order="update:Q"),
        plane.mark_point(size=90, filled=False).transform_filter(alt.datum.update == 1),
        plane.mark_circle(size=110, opacity=1).transform_filter(alt.datum.last),
    )


def cosine_and_l2(run: Recording) -> "TopLevelMixin":
    """How alike each z stays to its first value, and how far each update moves it."""
    import altair as alt

    rows = [
        {"adviser": adviser, "update": update, "cosine": cosine, "l2": l2}
        for adviser, trail in _series(run)["latents"].items()
        for update, (cosine, l2) in enumerate(zip(trail["cosine"], trail["l2"], strict=True), 1)
    ]
    lines = _lines(rows).encode(_count("update"), _by_adviser()).properties(height=170)
    return alt.vconcat(
        lines.encode(alt.Y("cosine:Q", title="Cosine to the first z").scale(zero=False)),
        lines.encode(alt.Y("l2:Q", title="L2 change of z")),
    )


def adoptions(run: Recording) -> "TopLevelMixin":
    """The steps that took each adviser's direction. The dashed line is the mean without emotion."""
    import altair as alt

    counts = _series(run)["adoptions"]
    rows = [{"adviser": adviser, "count": count} for adviser, count in counts.items()]
    chart = alt.Chart({"values": rows}, width=300)
    bars = chart.mark_bar().encode(
        alt.X("adviser:N", title="Adviser", sort=None).axis(labelAngle=0),
        alt.Y("count:Q", title="Adoptions").axis(format="d", tickMinStep=1),
        _by_adviser().legend(None),
    )
    others = chart.transform_filter(alt.datum.adviser != "emotion")
    mean = others.transform_aggregate(count="mean(count)").encode(y="count:Q")
    return alt.layer(bars, mean.mark_rule(strokeDash=(4, 4)))


def trust_and_mood(run: Recording) -> "TopLevelMixin":
    """Trust and mood after each step. A dotted line ends an episode, and mood starts again at 1."""
    import altair as alt

    trust, world = Trust(), World()
    trusts: Rows = []
    moods: Rows = []
    for step, _ in enumerate(run.walk(StepRemembered, along=[trust, world]), 1):
        moods.append({"step": step, "episode": world.episode, "mood": world.mood / 100})
        trusts += [{"step": step, "adviser": a, "trust": t} for a, t in trust.scores.items()]
    steps = _count("step").scale(domain=(0, len(moods)), nice=False)
    last_steps = {row["episode"]: row["step"] for row in moods}.values()
    ends = alt.Chart({"values": [{"step": step} for step in last_steps]}).encode(steps)
    rules = ends.mark_rule(strokeDash=(1, 3), color="grey")
    upper = _lines(trusts).encode(steps, alt.Y("trust:Q", title="Trust"), _by_adviser())
    lower = alt.Chart({"values": moods}, height=130).encode(
        steps, alt.Y("mood:Q", title="Mood").scale(domain=(0, 2)), detail="episode:N"
    )
    mood = lower.mark_line(color="black", strokeWidth=1) + lower.mark_circle(color="black", size=12)
    return alt.vconcat(rules + upper.properties(height=200), rules + mood)


def _series(run: Recording) -> dict[str, Any]:
    return run.results or run.view(Measures).series()


def _lines(rows: Rows) -> "Chart":
    import altair as alt

    dotted = len(rows) <= len(ADVISERS)  # a line of one point does not show
    chart: Chart = alt.Chart({"values": rows}).mark_line(strokeWidth=1.5, point=dotted)
    return chart


def _count(field: str) -> "X":
    import altair as alt

    return alt.X(f"{field}:Q", title=field.capitalize()).axis(format="d", tickMinStep=1)


def _by_adviser() -> "Color":
    import altair as alt

    return alt.Color("adviser:N", title="Adviser").scale(domain=list(ADVISERS))
