"""Forks, diffs and packs."""

import shutil
import sys
from itertools import count
from pathlib import Path

import pytest
import raw_logs
import zstandard
from pydantic import BaseModel

import simledger
from simledger import scenario


@pytest.fixture
def server(serve):
    """Never gives one answer twice, so a reused reply shows."""
    amounts = count(1)
    return serve(lambda request: f'{{"amount": {next(amounts)}}}')


@pytest.fixture
def parent(cli, server, auction_file):
    cli(f"run auction.py --name a --set rounds=3 --model m --base-url {server.url}")
    server.requests.clear()
    return simledger.load("a")


def calls(name):
    return raw_logs.of_type(f"runs/{name}/events.jsonl", "llm.called")


def replies(name):
    return [(call["data"]["model"], call["data"]["text"]) for call in calls(name)]


def test_an_unchanged_fork_makes_no_call_and_outlives_its_parent(cli, server, parent):
    assert "9 replies were reused from the parent, and 0 are new" in cli("fork a --name b").out
    assert "The events are the same" in cli("diff a b").out
    assert simledger.load("b").started.parent.head == parent.head
    assert (server.requests, simledger.load("b").cost) == ([], 0)
    shutil.rmtree("runs/a")
    cli("replay b")
    cli("verify b")


def test_a_longer_fork_pays_only_for_the_new_rounds(cli, server, parent):
    assert server.url in cli("fork a --name b --set rounds=5", expect=2).err
    assert not Path("runs/b").exists()
    made = cli(f"fork a --name b --set rounds=5 --base-url {server.url} --format json").json
    assert (made["reused"], made["new"], len(server.requests)) == (9, 6, 6)
    assert replies("b")[:9] == replies("a")
    difference = cli("diff a b --format json").json
    assert difference["settings"] == {"config.rounds": [3, 5]}
    assert difference["parted_at"] == len(parent) - 1
    house = [simledger.state(name, "wealth")["house"] for name in "ab"]
    assert difference["projections"]["wealth.house"] == house


def test_a_stopped_fork_resumes_with_its_parent_gone(cli, server, parent):
    flags = f"--base-url {server.url}"
    cli(f"fork a --name b --set rounds=5 --max-calls 2 {flags}", expect=3)
    shutil.rmtree("runs/a")
    made = cli(f"resume b --max-calls 6 {flags} --format json").json
    assert (made["reused"], made["new"], len(server.requests)) == (9, 6, 6)


def test_after_at_a_new_model_or_endpoint_is_really_asked(cli, serve, server, parent):
    at, other = calls("a")[3]["seq"], serve(lambda request: '{"amount": 0}')
    cli(f"fork a --name b --at {at} --model other --base-url {server.url}")
    assert replies("b")[:4] == replies("a")[:4]
    assert (
        [model for model, _ in replies("b")[4:]]
        == [r["model"] for r in server.requests]
        == ["other"] * 5
    )
    cli("replay b")
    assert cli("fork b --name c --format json").json["new"] == 0
    cli(f"fork a --name d --at {at} --base-url {other.url}")
    assert len(other.requests) == 5
    assert cli(f"fork a --base-url {other.url} --switch-endpoint --format json").json["new"] == 0
    assert cli("fork a --model rules --format json").json["new"] == 9
    assert "--model" in cli(f"fork a --at {at}", expect=2).err


def test_one_reply_can_be_replaced(cli, parent):
    call = calls("a")[4]
    cli("fork a --name b --reply", f'{call["seq"]}={{"amount": 900}}')
    assert replies("b")[4] == ("override", '{"amount": 900}')
    assert simledger.state("b", "wealth")[call["actor"]] <= -900
    assert simledger.diff("a", "b").parted_at == call["seq"]
    assert simledger.load("b").started.parent.reply == (call["seq"], '{"amount": 900}')
    cli("replay b")


def test_an_intervention_is_refused_if_the_runs_part_before_it(cli, server, parent, auction_file):
    last = calls("a")[-1]["seq"]
    Path("changed.py").write_text(auction_file.read_text().replace("Bid.", "Offer."))
    for change in ("--set rounds=1", "--scenario changed.py", f"--model n --base-url {server.url}"):
        assert "part before" in cli(f"fork a --reply {last}=x {change}", expect=2).err
    for flags in (
        "--reply 0=x",
        "--reply x=1",
        "--reply 999=x",
        "--flip 5",
        "--flip 1 --flip 2",
        "--at -1 --model n",
    ):
        cli(f"fork a {flags}", expect=2)
    assert ([path.name for path in Path("runs").iterdir()], server.requests) == (["a"], [])


def test_a_fork_recovers_from_a_bug(cli, server, auction_file):
    Path("buggy.py").write_text(
        auction_file.read_text().replace("best.data.amount,", "best.data.amuont,")
    )
    flags = f"--base-url {server.url}"
    err = cli(f"run buggy.py --name a --model m {flags}", expect=1).err
    assert "buggy.py, line" in err and "simledger fork a" in err and "Traceback" not in err
    cli(f"resume a {flags}", expect=2)
    assert cli(f"fork a --scenario auction.py {flags} --format json").json["reused"] == 3
    assert len(server.requests) == 30


class Effort(BaseModel):
    effort: str = "low"


def test_samples_keep_their_order_and_any_parameter_makes_another_request():
    letters = iter("ABCD")

    model = simledger.Model(lambda request: next(letters), name="letters", concurrency=1)

    @scenario
    async def twice(run, config: Effort):
        return [(await run.chat("Again.", reasoning_effort=config.effort)).text for _ in range(2)]

    run = simledger.replay(simledger.record(twice, model=model))
    assert run.results == simledger.fork(run).results == {"result": ["A", "B"]}
    assert simledger.fork(run, config={"effort": "high"}, model=model).results == {
        "result": ["C", "D"]
    }


def test_reversals_add_up_from_fork_to_fork():
    @scenario
    async def deciding(run):
        verdicts = [
            run.decide("wish", "tea", True),
            run.decide("way", "me", "up", otherwise="down"),
        ]
        run.decide("fate", "me", "fixed")
        return {"values": [v.value for v in verdicts], "seqs": [v.seq for v in verdicts]}

    run = simledger.record(deciding)
    first, second = run.results["seqs"]
    once = simledger.fork(run, flip=first)
    twice = simledger.replay(simledger.fork(once, flip=second))
    assert (once.results["values"], twice.results["values"]) == ([False, "up"], [False, "down"])
    assert simledger.fork(twice, flip=first).results == run.results
    assert simledger.verify(twice)
    with pytest.raises(simledger.BadInput, match="no alternative"):
        simledger.fork(run, flip=second + 1)
    raw_logs.forge(run.path, first, overridden=True)
    assert not simledger.verify(run)


def test_every_reading_command_takes_a_pack(cli, parent):
    cli("pack a")
    assert zstandard.decompress(Path("a.jsonl.zst").read_bytes()) == parent.path.read_bytes()
    assert "exists" in cli("pack a", expect=2).err
    for command in ("verify {}", "state {} wealth", "why {} 5", "show {}", "diff {} a"):
        cli(command.format("a.jsonl.zst"))
    cli("replay a.jsonl.zst --scenario auction.py")
    assert cli("sql 'SELECT count(*) n FROM calls' --run a.jsonl.zst --format json").json == [
        {"n": 9}
    ]
    assert cli("fork a.jsonl.zst --scenario auction.py --format json").json["new"] == 0


def test_a_damaged_or_bloated_pack_is_refused(cli, parent):
    pack = simledger.pack("a")
    whole = pack.read_bytes()
    for content in (
        whole[:-40],
        whole[:99] + b"????" + whole[103:],
        zstandard.compress(b"\n" * 10**7),
    ):
        pack.write_bytes(content)
        assert "damaged" in cli(f"show {pack}", expect=1).err
    pack.write_bytes(zstandard.compress(b"x" * (65 * 2**20)))
    assert "64 MiB" in cli(f"show {pack}", expect=1).err
    nine_gib_header = b"\x28\xb5\x2f\xfd\xc0\x00" + (9 * 2**30).to_bytes(8, "little")
    pack.write_bytes(nine_gib_header + bytes(20))
    assert "8 GiB" in cli(f"show {pack}", expect=2).err


def test_a_fork_asks_a_plain_function_and_the_rules_again(auction_file):
    def bidding(amount):
        return lambda request: f'{{"amount": {amount}}}'

    run = simledger.record("auction.py", model=bidding(1))
    assert simledger.state(simledger.fork(run, model=bidding(2)), "wealth")["house"] == 20
    ruled = simledger.record("auction.py")
    auction_file.write_text(auction_file.read_text().replace(": 5", ": 6"))
    assert simledger.state(simledger.fork(ruled, scenario="auction.py"), "wealth")["house"] == 60


def test_a_fork_runs_an_effect_again_once_its_module_has_changed(cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("scoring_tools.py").write_text("POINTS = 1\ndef score(): return POINTS\n")
    Path("scored.py").write_text(
        "import scoring_tools, simledger\n@simledger.scenario\nasync def scored(run):\n"
        "    return (await run.effect(scoring_tools.score, rerun=True)).value\n"
    )
    cli("run scored.py --name a")
    Path("scoring_tools.py").write_text("POINTS = 200\ndef score(): return POINTS\n")
    del sys.modules["scoring_tools"]
    assert cli("fork a --scenario scored.py --format json").json["results"] == {"result": 200}


def test_a_failed_fork_keeps_the_replies_that_it_never_reached(cli, server, parent, auction_file):
    Path("buggy.py").write_text(auction_file.read_text().replace("best = max", "best = mox"))
    cli("fork a --name b --scenario buggy.py", expect=1)
    shutil.rmtree("runs/a")
    assert cli("fork b --scenario auction.py --format json").json["reused"] == 9
    assert server.requests == []
