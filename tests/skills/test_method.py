import json
import re
from itertools import groupby
from statistics import fmean, variance

import pytest
import raw_logs
from scipy.interpolate import make_interp_spline

import simledger
from simledger.scenarios.skills.rules import rules

AGENTS = ["ada", "bo", "cy", "di"]


def briefing_of(run, call):
    return run.conversation(call)[0]["content"]


@pytest.mark.parametrize("market", ["auction", "cournot"])
@pytest.mark.parametrize("method", ["oase", "reflexion"])
def test_each_market_and_method_replays_and_verifies(evolve, logged, market, method):
    run = evolve(market=market, method=method, gate="margin", margin=0)
    simledger.replay(run, out="again.jsonl")
    assert raw_logs.read("again.jsonl") == raw_logs.read(run.path)
    assert simledger.verify(run)
    assert run.results["adoptions"] == len(logged(run, "edit.adopted")) > 0
    last = logged(run, "policy.measured")[-4:]
    ideal = {"auction": lambda v: 0.75 * v, "cournot": lambda c: 2.6 - 0.5 * c}[market]
    gaps = [abs(a - ideal(t)) for p in last for t, a in zip(p["types"], p["actions"], strict=True)]
    assert run.results["final_distance"] == pytest.approx(fmean(gaps))


def test_reflexion_reflects_and_adopts_one_revision_untested(evolve, logged):
    run = evolve(method="reflexion")
    edits = logged(run, "edit.proposed")
    assert len(edits) == 2 * 4
    assert {e["edit"] for e in logged(run, "edit.adopted")} == {e["edit"] for e in edits}
    assert not run.seqs("pair.evaluated")
    assert run.results["paired_variance_ratio"] is None
    assert "Your reflection: " in run.conversation(max(edits[0]["causes"]))[1]["content"]


def payoff_from_calls(run, pair, library, snapshot, seed):
    """Draw the trial again from its seed, and work out each seat's action from the cited calls."""
    config, events = run.started.config, raw_logs.read(run.path)
    said = {}
    for seq in (seq for seq in pair["causes"] if events[seq]["type"] == "llm.called"):
        briefing, question = (message["content"] for message in run.conversation(seq))
        skills, notes = re.search(r"one\):\n(.*)\n\nYour notes:\n(.*)", briefing, re.S).groups()
        private = float(re.search(r"is ([\d.]*\d)", question)[1])
        said[skills, notes == "(none)", private] = json.loads(events[seq]["data"]["text"])["amount"]
    archived = simledger.state(run, "libraries", at=run.seqs("population.archived")[snapshot])
    seat, auction = AGENTS.index(pair["actor"]), config["market"] == "auction"
    grid = [0.1, 0.3, 0.5, 0.7, 0.9] if auction else [1.2, 1.6, 2.0, 2.4, 2.8]

    def clipped(amount, private):
        return min(max(amount, 0), private if auction else 2.5)

    low, high = (0, 1) if auction else (1, 3)
    draws, payoffs = simledger.Stream(seed), []
    for _ in range(config["pair_episodes"]):
        types, luck = [draws.uniform(low, high) for _ in AGENTS], draws.random()
        actions = []
        for n, private in enumerate(types):
            skills = library if n == seat else archived[AGENTS[n]]["library"]
            # Only the rivals have the neutral memory.
            known = [clipped(said[skills, n != seat, x], x) for x in grid]
            actions.append(clipped(float(make_interp_spline(grid, known, k=1)(private)), private))
        if auction:
            tied = [n for n, bid in enumerate(actions) if bid == max(actions)]
            payoffs.append((types[seat] - actions[seat]) * (tied[int(luck * len(tied))] == seat))
        else:
            payoffs.append((10 - sum(actions) - types[seat]) * actions[seat])
    return fmean(payoffs)


@pytest.mark.parametrize("market", ["auction", "cournot"])
@pytest.mark.parametrize("paired", [True, False])
def test_pair_payoffs_follow_from_the_calls_that_they_cite(evolve, logged, market, paired):
    run = evolve(market=market, paired=paired, gate="none", pair_episodes=6, candidates=1)
    edits = {edit["edit"]: edit for edit in logged(run, "edit.proposed")}
    pairs = [pair for pair in logged(run, "pair.evaluated") if pair["generation"] == 2][::2]
    assert {pair["snapshot"] for pair in pairs} == {0, 1}
    assert any(pair["candidate"] != pair["incumbent"] for pair in pairs)
    for pair in pairs:
        edit = edits[pair["edit"]]
        new = (edit["after"], pair["snapshot"], pair["seed"])
        old = (edit["before"], pair["incumbent_snapshot"], pair["incumbent_seed"])
        assert pair["candidate"] == pytest.approx(payoff_from_calls(run, pair, *new))
        assert pair["incumbent"] == pytest.approx(payoff_from_calls(run, pair, *old))
        assert (new[1:] == old[1:]) == paired


def test_pairing_cuts_the_variance_of_a_difference(evolve, logged):
    paired, unpaired = (evolve(market="cournot", paired=p, pairs=30) for p in (True, False))
    together = apart = 0
    for _, pairs in groupby(logged(paired, "pair.evaluated"), lambda pair: pair["edit"]):
        new, old = zip(*((pair["candidate"], pair["incumbent"]) for pair in pairs), strict=True)
        together += variance(a - b for a, b in zip(new, old, strict=True))
        apart += variance(new) + variance(old)
    assert paired.results["paired_variance_ratio"] == pytest.approx(together / apart)
    assert together / apart < 0.2
    assert unpaired.results["paired_variance_ratio"] == pytest.approx(1, abs=0.25)


def test_trials_meet_the_last_snapshots_and_adoptions_come_together(evolve, logged):
    run = evolve(generations=4, window=2, gate="none")
    pairs, archives = logged(run, "pair.evaluated"), run.seqs("population.archived")
    for generation, window in enumerate([{0}, {0, 1}, {1, 2}, {2, 3}], 1):
        own = [pair for pair in pairs if pair["generation"] == generation]
        assert {pair["snapshot"] for pair in own} == window
        span = range(archives[generation - 1], archives[generation])
        adoptions = [seq for seq in run.seqs("edit.adopted") if seq in span]
        assert len(adoptions) == 4
        assert own[-1]["seq"] < adoptions[0]


def test_memory_is_private_and_keeps_the_last_notes(evolve, logged):
    run = evolve(generations=3, notes=2, memory=lambda request: {"note": f"n{request.seed}"})
    notes = logged(run, "note.written")
    edits = [edit for edit in logged(run, "edit.proposed") if edit["generation"] == 3]
    for edit in edits:
        call = next(seq for seq in edit["causes"] if run[seq].type == "llm.called")
        own = [note["note"] for note in notes if note["actor"] == edit["actor"]]
        assert re.findall(r"- (n\d+)", briefing_of(run, call)) == own[1:]
    assert len(edits) == 4 * 3


def test_each_library_memory_and_type_is_asked_once_at_temperature_0(evolve, logged):
    calls = [call for call in logged(evolve(), "llm.called") if call.get("role") == "actor"]
    assert len({call["request"] for call in calls}) == len(calls) > 0
    assert {call["params"]["temperature"] for call in calls} == {0}


def test_with_no_bins_the_actor_is_asked_at_every_type_drawn(evolve, logged):
    run = evolve(type_bins=0, generations=1)
    bids = logged(run, "bid.placed")
    for bid in bids:
        assert f"is {bid['private']:.6g}." in run.conversation(max(bid["causes"]))[1]["content"]
    assert all(bid["action"] == pytest.approx(0.9 * bid["private"], abs=1e-6) for bid in bids)


@pytest.mark.parametrize(
    ("market", "asked", "action"),
    [("auction", 7, "private"), ("auction", -1, 0), ("cournot", 7, 2.5), ("cournot", -1, 0)],
)
def test_an_action_out_of_bounds_is_clipped_and_both_are_kept(
    evolve, logged, market, asked, action
):
    run = evolve(market=market, actor={"amount": asked}, generations=1)
    bids = logged(run, "bid.placed")
    assert [bid["action"] for bid in bids] == pytest.approx([b.get(action, action) for b in bids])
    assert {(bid["asked"], bid["abstained"]) for bid in bids} == {(asked, False)}


def test_an_actor_with_no_number_is_asked_again_and_then_abstains(evolve, logged):
    def actor(request):
        hopeless, slow = "is 0.9." in request.prompt, request.sample == 0
        return "Let me think." if hopeless or slow else rules(request)

    run = evolve(actor=actor, generations=1, episodes=12)
    bids = logged(run, "bid.placed")
    assert [bid["abstained"] for bid in bids] == [bid["private"] >= 0.8 for bid in bids]
    abstained = [bid for bid in bids if bid["abstained"]]
    assert {(bid["asked"], bid["action"]) for bid in abstained} == {(None, 0)}
    assert run.results["abstentions"] == len(abstained)
    cited = [run[seq].data for seq in abstained[0]["causes"]]
    assert [call["sample"] for call in cited if call.get("outcome") == "invalid"] == [2]
    beside = [bid["action"] for bid in bids if 0.7 < bid["private"] < 0.8]
    assert beside == pytest.approx([0.9 * 0.7] * len(beside))  # not drawn towards the abstention
    assert beside
