from itertools import product
from statistics import fmean

import pytest
from scipy.optimize import minimize_scalar

import simledger
from simledger.scenarios import skills
from simledger.scenarios.skills.markets import Auction, Cournot


def test_bidding_nine_tenths_has_the_known_distance_and_response_gain():
    config = {"generations": 1, "margin": 9, "pairs": 2, "pair_episodes": 1}
    results = simledger.record("skills", config=config).results
    assert results["first_distance"] == results["final_distance"] == pytest.approx(0.075)
    assert results["slope_ratio"] == pytest.approx(1.2)
    assert results["intercept"] == pytest.approx(0, abs=1e-12)
    assert results["probe_gain"] == pytest.approx(0.008935, abs=0.002)  # it is an estimate


@pytest.mark.parametrize(("value", "slope"), [(0.8, 0.9), (0.4, 0.75), (1.0, 0.6)])
def test_the_best_bid_against_linear_rivals(value, slope):
    market = Auction(4)
    rival_bids = [slope * v for v in market.midpoints(20)]

    def earned(bid):
        return fmean(market.payoff(0, value, [bid, *r], 0) for r in product(rival_bids, repeat=3))

    best = min(0.75 * value, slope)
    assert earned(best) > max(earned(best - 0.1), earned(best + 0.1))
    assert market.equilibrium(value) == pytest.approx(0.75 * value)


def test_a_tie_has_one_winner_and_each_bidder_an_equal_chance():
    market, bids = Auction(4), [0.5, 0.2, 0.5, 0.5]
    payoffs = [[market.payoff(n, 1, bids, luck) for n in range(4)] for luck in (0.1, 0.5, 0.9)]
    assert payoffs == [[0.5, 0, 0, 0], [0, 0, 0.5, 0], [0, 0, 0, 0.5]]


@pytest.mark.parametrize(("firms", "cost"), [(3, 1.5), (4, 1), (4, 3), (6, 2.2)])
def test_cournots_equilibrium_is_a_best_response_to_itself(firms, cost):
    market = Cournot(firms)
    rivals = [fmean(map(market.equilibrium, market.midpoints(20)))] * (firms - 1)
    best = minimize_scalar(lambda q: -market.payoff(0, cost, [q, *rivals], 0), bounds=(0, 2.5))
    assert market.equilibrium(cost) == pytest.approx(best.x, abs=1e-4)
    assert Cournot(4).equilibrium(cost) == pytest.approx(2.6 - 0.5 * cost)


def test_cournots_price_stops_at_zero():
    assert Cournot(5).payoff(0, 2, [2.5] * 5, 0) == -5


def test_cournot_refuses_a_number_of_firms_with_no_feasible_equilibrium(cli):
    assert "3 to 15" in cli("run skills --set market=cournot --set agents=2", expect=2).err


def test_the_winner_pays_the_house_its_bid(evolve, logged):
    run = evolve()
    bids = {bid["seq"]: bid["amount"] for bid in logged(run, "bid.placed")}
    highest = [max(map(bids.get, each["causes"])) for each in logged(run, "episode.played")]
    assert (len(bids), len(highest)) == (2 * 3 * 4, 2 * 3)
    assert [payment["amount"] for payment in logged(run, "money.transferred")] == highest


def test_a_firms_balance_is_its_profit(evolve, logged):
    run = evolve(market="cournot")
    payoffs = [each["payoffs"][0] for each in logged(run, "episode.played")]
    balance = sum(
        each["amount"] * ((each["payee"] == "ada") - (each["payer"] == "ada"))
        for each in logged(run, "money.transferred")
    )
    assert balance / 1e6 == pytest.approx(sum(payoffs), abs=1e-5)


class Commons(skills.Market):
    type_name, type_range = "private need", (2.0, 4.0)
    action_name, action_range = "catch", (1.0, 5.0)
    first_strategy = "Catch 0.1 * private need + 4.5."
    rules = "A catch earns need times itself, less half its square and a tenth of the others'."

    def payoff(self, seat, private, actions, luck):
        own = actions[seat]
        return private * own - own * own / 2 - (simledger.portable.total(actions) - own) / 10

    def equilibrium(self, private):
        return private


@pytest.fixture
def commons():
    @simledger.scenario(**skills.PARTS)
    async def commons(run: simledger.Run, config: skills.Settings):
        return await skills.evolve(run, config, Commons(config.agents))

    return commons


def test_a_user_adds_a_third_market(evolve, logged, commons):
    run = evolve(commons, generations=5, gate="margin")
    assert run.results["first_distance"] == pytest.approx(1.8)
    assert run.results["final_distance"] < 1.4
    assert {check.status for check in simledger.verify(simledger.replay(run)).checks} == {"ok"}
    assert not simledger.why(run, logged(run, "edit.adopted")[0]["edit"]).disagreements
    assert commons.figures["policies"](run).layer[0].data["values"]


@pytest.mark.parametrize(
    ("attribute", "value", "words"),
    [
        ("type_range", (2.0, 2.0), "type_range is .* the lower one first"),
        ("action_range", (5.0, 1.0), "action_range is .* the lower one first"),
        ("payoff", lambda *_: None, "payoff returned .* one finite number"),
        (
            "__init__",
            lambda self, agents: setattr(self, "agents", 2),
            "2 agents, but the run has 4",
        ),
    ],
)
def test_a_faulty_market_is_refused(evolve, commons, monkeypatch, attribute, value, words):
    monkeypatch.setattr(Commons, attribute, value)
    with pytest.raises(simledger.ScenarioFailed, match=words):
        evolve(commons)


def test_a_market_must_name_its_action(evolve, commons, monkeypatch):
    monkeypatch.delattr(Commons, "action_name")
    with pytest.raises(simledger.ScenarioFailed, match="has no `action_name`"):
        evolve(commons)


def test_reports_show_the_sizes_that_a_users_market_chose(evolve, commons):
    run = evolve(commons, generations=1, pairs=None)
    assert commons.settings_in_force(run) == {"pairs": 32, "pair_episodes": 2, "margin": 0.002}


def test_an_abstention_stays_within_a_markets_limits(evolve, logged, commons):
    run = evolve(commons, actor="I pass.", generations=1)
    assert {bid["action"] for bid in logged(run, "bid.placed")} == {1.0}


def bidding(slope):
    operation = {
        "op": "edit",
        "skill": 2,
        "condition": "always",
        "strategy": f"Bid {slope} * value",
    }
    return {"operations": [operation]}


def test_no_bid_just_above_the_equilibrium_gains_by_breaking_ties(evolve, logged):
    class AtEquilibrium(Auction):
        first_strategy = "Bid 0.75 * value."

    @simledger.scenario(**skills.PARTS)
    async def settled(run: simledger.Run, config: skills.Settings):
        return await skills.evolve(run, config, AtEquilibrium(config.agents))

    # If bids could tie, 0.751 would gain 0.0046 here. Its true gain is -1e-6.
    editor = {"candidates": [bidding(0.751)]}
    run = evolve(settled, editor=editor, generations=1, type_bins=20, pairs=32, pair_episodes=100)
    assert [gate["gain"] for gate in logged(run, "gate.decided")] == pytest.approx(
        [0] * 4, abs=6e-4
    )
    assert run.results["adoptions"] == 0


def test_more_episodes_cost_no_more_calls(evolve):
    few, many = (evolve(generations=1, pair_episodes=n, margin=9) for n in (1, 200))
    assert len(few.seqs("llm.called")) == len(many.seqs("llm.called"))


def test_a_market_needs_no_equilibrium(evolve):
    class Unsolved(Commons):
        equilibrium = skills.Market.equilibrium

    @simledger.scenario(**skills.PARTS)
    async def unsolved(run: simledger.Run, config: skills.Settings):
        return await skills.evolve(run, config, Unsolved(config.agents))

    run = evolve(unsolved, margin=9)
    assert "final_distance" not in run.results
    assert (run.results["slope"], run.results["intercept"]) == pytest.approx((0.1, 4.5))
    assert simledger.verify(run)
    assert all(figure(run).to_dict() for figure in unsolved.figures.values())
