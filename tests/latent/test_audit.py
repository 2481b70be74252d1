"""`why`, the advice not taken, and what `verify` catches."""

import shutil

import pytest
from raw_logs import forge, of_type, read, write_chained

import simledger

ADVICE = {"rational": "right", "risk": "right", "habit": "left"}


@pytest.fixture
def run(steer):
    return steer("B.....G", ["right"] * 2, advice=ADVICE, followed="habit", episodes=2)


def sections_of(explanation):
    return {section.title: section for section in explanation.sections}


def test_why_keeps_what_was_said_apart_from_what_is_proved(run):
    seq = run.seqs("advice.adopted")[2]
    explanation = simledger.why(run, seq)
    assert "episode 2, step 1" in explanation.verdict
    assert "right from (0,0), as proposed by rational, risk" in explanation.verdict
    assert not explanation.disagreements
    sections = sections_of(explanation)
    assert all(bool(each.quote) == title.startswith("Said") for title, each in sections.items())

    rows = {row["adviser"]: row for row in sections["Proved: the proposals"].rows}
    assert {name: row["trust"] for name, row in rows.items()} == simledger.state(
        run, "trust", at=seq
    )
    assert (rows["rational"]["Q hint"], rows["emotion"]["Q hint"]) == ("right", "up, down, left")
    assert len(sections["Proved: the style words in each prompt"].rows) == 5
    assert (
        sections["Proved: the episodes recalled"].rows[0]["route"]
        == "(0,0) right (1,0) right (3,0)"
    )
    steps = sections["Proved: the past steps that the controller saw"].rows
    assert [(row["speed"], row["next speed"]) for row in steps] == [(1, 2), (2, 2)]
    assert sections["Said by the controller in episode 1, and recalled"].quote.startswith(
        "The controller thinks"
    )
    assert sections["Said by the risk adviser"].quote == "risk says so"
    assert "followed habit, who did not propose right" in sections["Said by the controller"].text
    assert run.results["followed_as_said"] == 0

    rational = sections["Proved: what the step did"].rows[1]
    assert (rational["trust"], rational["Q"]) == ("0.456 → 0.484", "0.020 → 0.042")
    assert rational["z rate"] == pytest.approx(0.42)
    assert rational["z moved"] == pytest.approx(
        run.results["latents"]["rational"]["l2"][2], abs=1e-6
    )


def test_why_works_on_a_log_that_ends_within_the_step(run):
    seq = run.seqs("advice.adopted")[1]
    write_chained("cut.jsonl", read(run.path)[: seq + 1])
    assert "ends before the step does" in simledger.why("cut.jsonl", seq).sections[-1].text


def test_what_if_takes_the_advice_of_the_most_trusted_dissenter(cli):
    cli("run latent --name a --set episodes=1 --set steps=6")
    run = simledger.load("a")
    [adoption] = run.sql("FROM advice_adopted WHERE len(advisers) < 4 ORDER BY seq DESC LIMIT 1")
    seq, trust = adoption["seq"], simledger.state(run, "trust", at=adoption["seq"])
    advice = {
        e["actor"]: e["data"]["direction"]
        for e in of_type(run.path, "advice.given")
        if e["seq"] < seq
    }
    dissenter = max((name for name in trust if advice[name] != adoption["advice"]), key=trust.get)

    assert "What if" in cli(f"why a {seq} --what-if").out
    fork = simledger.load("a-what-if-1")
    assert fork[seq].data["advice"] == advice[dissenter]
    assert dissenter in fork[seq].data["advisers"]
    assert (
        next(e for e in fork if e.seq > seq and e.type == "body.moved").data["direction"]
        == advice[dissenter]
    )
    assert "A fork overrode the controller" in simledger.why(fork, seq).verdict
    assert simledger.verify(fork)
    simledger.replay(fork)


def test_with_no_dissent_the_alternative_is_an_open_way(steer):
    run = steer("G.\n.B", ["up"])
    assert run.sql("SELECT otherwise ->> '$' AS way FROM decision_made") == [{"way": "left"}]


@pytest.mark.parametrize(
    ("tag", "changes", "check"),
    [
        ("advice.adopted", {"advisers": ["rational", "emotion"]}, "adoptions"),
        ("direction.chosen", {"direction": "left"}, "adoptions"),
        ("decision.made", {"computed": "left"}, "adoptions"),
        ("body.moved", {"path": [[0, 0], [2, 0]]}, "moves"),
        ("body.moved", {"direction": "left", "path": [[0, 0]]}, "moves"),
        ("rewards.paid", {"next_state": None}, "moves"),
        ("advice.given", {"hints": ["down"]}, "hints"),
    ],
)
def test_verify_and_why_catch_a_forged_step(cli, run, tag, changes, check):
    shutil.copy(run.path, "forged.jsonl")
    forge("forged.jsonl", run.seqs(tag)[0], **changes)
    assert check in [
        c.name for c in simledger.verify("forged.jsonl").checks if c.status == "failed"
    ]
    cli(f"why forged.jsonl {run.seqs('advice.adopted')[0]}", expect=1)


@pytest.mark.parametrize("changes", [{"next_speed": 4}, {"advisers": ["emotion"]}])
def test_verify_catches_a_false_account_of_a_step(run, changes):
    shutil.copy(run.path, "forged.jsonl")
    forge("forged.jsonl", run.seqs("step.observed")[0], **changes)
    [failed] = [c for c in simledger.verify("forged.jsonl").checks if c.status == "failed"]
    assert "told of another step" in failed.detail


def test_why_notices_a_recall_that_the_memory_does_not_give(run):
    shutil.copy(run.path, "forged.jsonl")
    forge("forged.jsonl", run.seqs("episodes.recalled")[2], recalled=[])
    faults = simledger.why("forged.jsonl", run.seqs("advice.adopted")[2]).disagreements
    assert "not the episodes most like" in faults[0]


def test_why_notices_when_the_controller_saw_other_trust(run):
    shutil.copy(run.path, "forged.jsonl")
    forge("forged.jsonl", run.seqs("learning.started")[0], initial_trust=0.9)
    [fault] = simledger.why("forged.jsonl", run.seqs("advice.adopted")[0]).disagreements
    assert "the controller saw other trust" in fault
