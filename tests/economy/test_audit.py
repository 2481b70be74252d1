import json
import shutil
from pathlib import Path

import pytest
import raw_logs

import simledger
from simledger import MoneyTransferred, Wealth
from simledger.scenarios.economy import economy, run_team
from simledger.scenarios.economy.events import AuctionWon, Bid, BidSet, Born, Died


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    config = {"episodes": 15, "test_size": 4}
    return simledger.record("economy", config=config, store=tmp_path_factory.mktemp("a"), name="a")


@pytest.fixture
def run(trained):
    shutil.copytree(trained.folder, "runs/a", ignore=shutil.ignore_patterns("cache"))
    return simledger.load("a")


@pytest.fixture
def team(run, cli):
    cli("state a team --out team.json")
    return json.loads(Path("team.json").read_text())


def sections(explanation):
    return {section.title: section for section in explanation.sections}


def test_every_account_sums_to_the_agents_wealth(trained):
    transfers = [each["data"] for each in raw_logs.of_type(trained.path, "money.transferred")]
    for born in trained.events(Born):
        agent = born.data.agent
        wealth = sum(
            paid["amount"] * ((paid["payee"] == agent) - (paid["payer"] == agent))
            for paid in transfers
            if paid["reason"] != "write-off"
        )
        explanation = simledger.why(trained, agent)
        *items, total = sections(explanation)["Account"].rows
        assert sum(item["amount"] for item in items) == total["amount"] == wealth
        assert ("went bankrupt" in explanation.verdict) == (wealth < 0)
        assert not explanation.disagreements
        chains = sections(explanation).get("Chains")
        traded = sum(item["amount"] for item in items if item["item"] not in ("endowment", "rent"))
        assert sum(row["net"] for row in (chains.rows if chains else ())) == traded


def test_why_gives_the_parent_the_rule_the_call_and_the_diff(run, cli):
    child = next(b for b in run.events(Born) if b.data.role == "executor" and b.data.parent)
    shown = cli("why a", child.data.agent).out
    assert f"Its parent was {child.data.parent}, which" in shown
    assert f"+Strategy: {child.data.strategy}" in shown
    assert f"reply at event {run.causes(child, simledger.LlmCalled)[0].seq}" in shown
    death = next(run.events(Died))
    assert "took it below 0" in cli("why a", death.seq).out


@pytest.mark.parametrize("reason", ["periodic", "role guard", "founder"])
def test_what_if_an_agent_had_not_been_born(run, cli, reason):
    agent = next(born.data.agent for born in run.events(Born) if born.data.reason == reason)
    cli("why a --what-if", agent)
    other = simledger.load(next(Path("runs").glob("a-what-if*")))
    assert agent not in {born.data.agent for born in other.events(Born)}
    assert simledger.verify(other)
    simledger.replay(other)


def first(tag, **wanted):
    def find(events):
        return next(e for e in events if e["type"] == tag and wanted.items() <= e["data"].items())

    return find


@pytest.mark.parametrize(
    ("find", "change", "check"),
    [
        (first("money.transferred", reason="rent"), {"amount": 1}, "accounts"),
        (first("money.transferred", reason="reward"), {"payee": "nobody"}, "accounts"),
        (first("money.transferred", reason="write-off"), {"amount": 1}, "accounts"),
        (
            first("money.transferred", reason="reward"),
            {"payer": "write-offs", "reason": "write-off"},
            "accounts",
        ),
        (first("money.transferred", reason="bid"), {"payee": "verifier-3"}, "auctions"),
        (first("money.transferred", reason="bid"), {"amount": 1}, "auctions"),
        (first("agents.woken"), {"eligible": ["verifier-3"]}, "auctions"),
        (first("bid.set"), {"amount": 100_000}, "bids"),
        (first("market.opened"), {"max_agents": 3}, "population"),
        (first("money.transferred", reason="rent"), {"amount": 10**9}, "population"),
        (first("agent.born", reason="periodic"), {"role": "other"}, "lineage"),
        (first("agent.born", reason="periodic"), {"agent": "planner-1"}, "lineage"),
        (first("agent.died"), {"wealth": 0}, "lineage"),
        (first("team.evaluated"), {"team": "0"}, "evaluation"),
    ],
)
def test_verify_catches_a_forgery(run, find, change, check):
    raw_logs.forge(run.path, find(raw_logs.read(run.path))["seq"], **change)
    assert check in {each.name for each in simledger.verify("a").checks if each.status == "failed"}


def test_verify_catches_a_winner_who_was_outbid(run):
    won = next(each for each in run.events(AuctionWon) if len(each.causes) > 1)
    loser = next(bid for bid in run.causes(won, Bid) if bid.actor != won.actor)
    raw_logs.forge(run.path, loser.seq, amount=10**9)
    assert "without the highest bid" in str(simledger.verify("a").checks)


def test_verify_catches_a_test_task_in_a_birth_prompt(run):
    question = first("episode.started", phase="test")(raw_logs.read(run.path))["data"]["question"]
    born = next(each for each in run.events(Born) if each.data.kind == "bad")
    prompt = run.causes(born, simledger.LlmCalled)[0].data.prompt
    raw_logs.forge(run.path, prompt, content=f"Task:\n{question}\n\nTranscript:\n", same_as=None)
    assert "was shown a test task" in str(simledger.verify("a").checks)


def test_why_disagrees_with_a_forged_death(run, cli):
    death = next(run.events(Died))
    raw_logs.forge(run.path, death.seq, wealth=-1)
    assert "the account comes to" in cli("why a", death.data.agent, expect=1).out


def test_an_exported_team_is_the_trained_one_and_runs_frozen(run, team):
    wealth = run.view(Wealth)
    assert all(agent["wealth"] == wealth[agent["id"]] / 1e6 for agent in team["agents"])
    assert len(team["agents"]) == run.results["agents"]
    frozen = run_team("team.json", config={"test_size": 4})
    assert frozen.results["test_score"] == run.results["test_score"]
    assert not list(frozen.events(MoneyTransferred, BidSet, Died))
    bids = {agent["id"]: round((agent["bid"] or 0) * 1e6) for agent in team["agents"]}
    assert all(bid.data.amount == bids[bid.actor] for bid in frozen.events(Bid))
    Path("team.json").unlink()
    assert simledger.verify(simledger.replay(frozen))


def test_an_exported_team_answers_one_question(team, cli):
    question = "question=What is 6 * 7?"
    shown = cli("run economy --format json --set population=team.json --set", question)
    assert shown.json["results"] == {"answer": "42"}
    assert run_team("team.json", question="What is 1 + 2?").results == {"answer": "3"}


def test_a_frozen_run_needs_no_answers(team):
    Path("new.csv").write_text("question\nWhat is 2 + 2?\nWhat is 9 - 1?\n")
    results = run_team("team.json", tasks="new.csv").results
    assert [each["answer"] for each in results["answers"]] == ["4", "8"]
    assert results["score"] is None


def test_tasks_seen_in_training_stay_out_of_a_frozen_test_score(cli):
    Path("sums.csv").write_text("question,answer,split\n1 + 1?,2,train\n2 + 2?,4,test\n")
    cli("run economy --name sums --set tasks=sums.csv")
    cli("state sums team --out team.json")
    Path("new.csv").write_text("question,answer\n1 + 1?,2\nWho?,me\n")
    results = run_team("team.json", tasks="new.csv").results
    assert (results["score"], results["test_score"], results["seen_in_training"]) == (0.5, 0, 1)


def test_a_team_brings_its_domain(cli):
    cli("run economy --name f --set domain=finance --set episodes=1 --set test_size=0")
    cli("state f team --out team.json")
    assert run_team("team.json", config={"test_size": 1}).started.config["domain"] == "finance"
    refusal = cli("run economy --set population=team.json --set domain=maths", expect=2)
    assert "for the 'finance' domain" in refusal.err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"role": "poet"}, "has the role 'poet'"),
        ({"id": "house"}, "is taken"),
        ({"bid": -1}, "bid"),
    ],
)
def test_a_mangled_team_is_refused(team, cli, change, words):
    team["agents"][0] |= change
    Path("team.json").write_text(json.dumps(team))
    assert words in cli("run economy --set population=team.json", expect=2).err


def test_the_figures_show_what_the_log_holds(trained):
    def rows(name):
        chart = economy.figures[name](trained).to_dict()
        return chart["data"].get("values") or chart["datasets"][chart["data"]["name"]]

    born, died = (len(raw_logs.of_type(trained.path, f"agent.{x}")) for x in ("born", "died"))
    events = [row["event"] for row in rows("wealth")]
    assert (events.count("born"), events.count("bankrupt")) == (born, died)
    assert sum(row["alive"] for row in rows("family_tree")) == born - died
    to_house = sum(row["total"] for row in rows("payments") if row["payee"] == "house")
    assert to_house == pytest.approx(trained.view(Wealth)["house"] / 1e6)
    assert rows("learning_curve")[-1]["score"] == trained.results["test_score"]


@pytest.mark.parametrize(
    ("config", "wealth"), [({"endowment": 0.75}, 0.75), ({"single_agent": True}, 0)]
)
def test_the_wealth_figure_starts_each_agent_at_what_it_was_given(config, wealth):
    run = simledger.record("economy", config={"episodes": 3, "test_size": 2} | config)
    chart = economy.figures["wealth"](run).to_dict()
    rows = chart["data"].get("values") or chart["datasets"][chart["data"]["name"]]
    assert {row["wealth"] for row in rows if row["event"] == "born"} == {wealth}


def test_why_counts_the_steps_of_calibration():
    config = {"preset": "calibrated", "calibration_tasks": 5, "episodes": 1, "test_size": 2}
    fate = sections(simledger.why(simledger.record("economy", config=config), "planner-1"))["Fate"]
    # The rule-based planner wakes once in each episode, and nobody else wakes before it.
    for phase, count in (("calibration", 5), ("training", 1), ("tests", 4)):
        assert f"In {phase} it won {count} of the {count} steps" in fate.text


def test_the_demo_has_a_query_and_a_subject(trained):
    assert trained.sql(economy.demo.query)[-1]["score"] == trained.results["test_score"]
    assert (
        "was born to" in simledger.why(trained, trained.sql(economy.demo.subject)[0]["seq"]).verdict
    )
