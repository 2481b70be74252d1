"""Events and results from inside a program, the commands that read its run, and studies."""

import json
import sys
from pathlib import Path

import pytest

import simledger
from simledger import BadInput, Diverged, Event

MARKET = """
    import simledger

    class Bid(simledger.Event, tag="bid.made"):
        text: str
        amount: int

    for name, amount in [("ada", 3), ("bö", int(sys.argv[1]))]:
        with simledger.actor(name):
            simledger.emit(Bid(ask(f"Bid, {name}."), amount))
        simledger.transfer(name, "seller", amount, reason="fish")
    ask("Sum up.")
    simledger.result(sold=2)
    simledger.result(takings=3 + amount)
"""


def test_a_programs_run_is_an_ordinary_run(program, counting, cli):
    command = program(MARKET)
    options = {"base_url": counting.url, "seed": 1, "prices": {"small": (100, 1000)}}
    run = simledger.exec([*command, "5"], name="a", **options)
    assert run.results == {"sold": 2, "takings": 8}
    bids = run.sql("SELECT actor, text, amount FROM bid_made ORDER BY seq")
    assert [tuple(bid.values()) for bid in bids] == [("ada", "r1", 3), ("bö", "r2", 5)]
    calls = run.sql("SELECT seq, actor FROM calls ORDER BY seq")
    assert [call["actor"] for call in calls] == ["ada", "bö", None]
    assert simledger.state(run, "wealth") == {"ada": -3, "bö": -5, "seller": 8}

    cli("verify a")
    assert "Bid, ada." in cli("why a", calls[0]["seq"]).out
    assert "$0.06" in cli("show a").out
    assert "small" in cli("ls").out
    cli("report a --out a.html")
    report = Path("a.html").read_text("utf-8")
    assert "takings" in report and "not available" not in report and "lexical" not in report
    packed = simledger.pack(run)
    assert simledger.verify(packed).ok
    simledger.replay(packed, command=[*command, "5"])
    with pytest.raises(Diverged, match=r"bid\.made"):
        simledger.replay(run, command=[*command, "6"])
    simledger.fork(run, name="b", command=[*command, "6"], base_url=counting.url)
    assert len(counting.requests) == 3
    assert "takings" in cli("diff a b").out


def test_outside_a_recording_they_do_nothing():
    class Bid(Event, tag="bid.made"):
        amount: int

    with simledger.actor("ada"):
        simledger.emit(Bid(1))
        simledger.transfer("ada", "bo", 1)
        simledger.result(score=1)
    assert list(Path().iterdir()) == []


def test_a_study_fills_in_its_command_without_a_shell(program, counting):
    program("""
        print(json.dumps(sys.argv[1:]), file=open("seen", "a"))
        ask("a")
        send("simledger/result", {"length": int(sys.argv[1]) + len(sys.argv[2])})
    """)
    Path("s.toml").write_text(f"""
        command = [{json.dumps(sys.executable)}, "town.py", "{{seed}}", "--say={{word}}"]
        seeds = "1-2"
        [grid]
        word = ["a b", "$HOME; {{seed}}"]
    """)
    study = simledger.sweep("s.toml", base_url=counting.url, workers=1)
    seen = sorted(map(json.loads, Path("seen").read_text().splitlines()))
    assert seen == [[s, f"--say={w}"] for s in "12" for w in ("$HOME; {seed}", "a b")]
    runs = [study.run(cell.run) for cell in study.manifest.cells]
    assert [run.results["length"] for run in runs] == [10, 11, 20, 21]
    assert "length" in study.measures
    simledger.sweep("s.toml", base_url=counting.url, workers=1)
    simledger.replay(runs[3], command=[sys.executable, "town.py", "{seed}", "--say={word}"])
    assert len(counting.requests) == 4


def test_a_study_refuses_a_setting_that_its_command_does_not_take(counting):
    Path("s.toml").write_text('command = ["true", "{size}"]\nseeds = "1"\n[grid]\nsise = [1, 2]')
    with pytest.raises(BadInput, match="sise"):
        simledger.sweep("s.toml", base_url=counting.url, workers=1)


def test_a_shell_variable_in_a_command_is_left_alone(chain, counting, printed):
    script = f"seed=mine; echo ${{seed}}; {' '.join(chain)}"
    simledger.exec(["sh", "-c", script], base_url=counting.url)
    assert printed()[:2] == ["mine", "r1"]
