import csv
import json
from itertools import product
from pathlib import Path

import pytest
import raw_logs

import simledger
from simledger.scenarios.economy.config import Config
from simledger.scenarios.economy.domains import network, sandbox
from simledger.scenarios.economy.domains.cloudcast import FIRST_PROGRAM, ProgramEvaluated
from simledger.scenarios.economy.players import rules

pytest.importorskip("pydantic_monty")

PRICES = {"a": {"b": 0.1, "c": 0.15}, "b": {"c": 0.1}, "c": {}}
BROADCAST = network.Broadcast("a", ["b", "c"], 100, 2)
# Enough relays for the published optimum. Offering all 71 regions is slower, and no cheaper.
RELAYS = ["aws:us-west-2", "azure:westus2", "gcp:asia-south2-a", "gcp:asia-southeast1-a"]
DIRECT = """
def route(prices, broadcast):
    source, count = broadcast["source_node"], broadcast["num_partitions"]
    return {end: [[source, end]] * count for end in broadcast["dest_nodes"]}
"""


def returning(plan):
    return f"def route(prices, broadcast):\n    return {plan!r}"


@pytest.fixture
def published(public_data):
    config = Config(domain="cloudcast", tasks=public_data / "cloudcast")
    return config.make_domain().read(config.tasks.text)[0].meta


def cheapest_tree(broadcast, prices, relays):
    """Paths of a least Steiner tree, from an integer programme: not the product's method."""
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import block_array, coo_array, eye_array

    kept = {broadcast.source_node, *broadcast.dest_nodes, *relays}
    prices = {a: {b: prices[a][b] for b in prices[a] if b in kept} for a in prices if a in kept}
    edges = [(a, b) for a in prices for b in prices[a]]
    place, count, ends = {r: n for n, r in enumerate(prices)}, len(edges), broadcast.dest_nodes
    rows = [place[a] for a, _ in edges] + [place[b] for _, b in edges]
    incidence = coo_array(([1] * count + [-1] * count, (rows, [*range(count)] * 2)))
    same, sent = eye_array(count), []
    for end, region in product(ends, prices):
        sent.append((region == broadcast.source_node) - (region == end))
    flows = [[None] + [incidence if a == b else None for b in ends] for a in ends]
    bought = [[same] + [-same if a == b else None for b in ends] for a in ends]
    spare = count * len(ends)
    limits = LinearConstraint(block_array(flows + bought), sent + [0] * spare, sent + [1] * spare)
    costs = [prices[a][b] for a, b in edges] + [0] * spare
    whole = [1] * count + [0] * spare
    used = milp(costs, constraints=limits, integrality=whole, bounds=Bounds(0, 1)).x
    paths = {broadcast.source_node: [broadcast.source_node]}
    for _ in prices:
        for (a, b), share in zip(edges, used, strict=False):
            if share > 0.5 and a in paths and b not in paths:
                paths[b] = [*paths[a], b]
    return {end: [paths[end]] * broadcast.num_partitions for end in ends}


def test_the_published_reference_plans_cost_1188_1035_and_618(published, public_data):
    prices, broadcasts = published["prices"], published["broadcasts"]
    with (public_data / "cloudcast/reference_costs.csv").open() as file:
        expected = sorted(csv.DictReader(file), key=lambda row: row["config"])
    for program, column, total in (
        (DIRECT, "direct", 1188),
        (FIRST_PROGRAM, "shortest_path", 1035),
    ):
        outcome = sandbox.run_program(program, prices, broadcasts)
        assert (outcome.costs, outcome.total) == ([float(row[column]) for row in expected], total)
    least = [float(network.least_cost(each, prices)) for each in broadcasts]
    assert least == [float(row["optimum"]) for row in expected]
    assert published["optimum"] == 618
    assert (
        sum(network.cost_of(cheapest_tree(b, prices, RELAYS), b, prices) for b in broadcasts) == 618
    )


def test_the_optimum_agrees_with_an_integer_programme():
    prices, broadcasts = network.generate(simledger.Stream(3))
    for each in broadcasts:
        tree = cheapest_tree(each, prices, relays=prices)
        assert network.least_cost(each, prices) == network.cost_of(tree, each, prices)


def test_a_partition_pays_once_for_an_edge():
    mixed = {"b": [["a", "b"]] * 2, "c": [["a", "b", "c"], ["a", "c"]]}
    assert sandbox.run_program(returning(mixed), PRICES, [BROADCAST]).total == 10 + 5 + 7.5


def test_prices_come_only_from_the_table():
    free = "    prices['a']['b'] = prices['a']['c'] = broadcast['data_vol'] = 0\n    source,"
    assert sandbox.run_program(DIRECT.replace("    source,", free), PRICES, [BROADCAST]).total == 25


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("while True:\n    pass", "time limit"),
        ("open('secret.txt').read()", "Error"),
        ("hoard = []\nwhile True:\n    hoard.append('x' * 10**6 + str(len(hoard)))", "memory"),
        ("def route(:", ""),
        (returning({"b": [["a", "b"]] * 2}), "c needs a list"),
        (returning({"b": [["a", "b"]] * 2, "c": [["b", "c"]] * 2}), "from a to there"),
        (returning({"b": [["a", "c", "b"]] * 2, "c": []}), "no edge from c to b"),
        (returning({"b": [["a", ["b"]]] * 2}), "no list of regions"),
    ],
)
def test_a_bad_program_gives_an_error_and_no_cost(program, words, monkeypatch):
    monkeypatch.setattr(sandbox, "TIME_LIMIT_S", 0.3 if "pass" in program else 10)
    Path("secret.txt").write_text("hidden words")
    outcome = sandbox.run_program(program, PRICES, [BROADCAST])
    assert outcome.total is None
    assert words in outcome.error
    assert "hidden words" not in outcome.error


def run_with(*programs, **config):
    Path("cost.csv").write_text("src,dest,cost\na,b,0.1\nb,c,0.1\na,c,0.15\n")
    fields = {"source_node": "a", "dest_nodes": ["b", "c"], "data_vol": 100, "num_partitions": 2}
    Path("one.json").write_text(json.dumps(fields))
    waiting = list(programs)

    def actor(request):
        if "You are the implementer" in request.prompt:
            return f"```python\n{waiting.pop(0)}\n```"
        return rules(request)

    files = {"domain": "cloudcast", "tasks": "cost.csv", "broadcasts": ["one.json"]}
    config = files | {"episodes": len(programs), "births": 0, **config}
    return simledger.record("economy", config=config, model={"actor": actor})


def paid(run, reason):
    signed = "CASE payer WHEN 'rewards' THEN amount ELSE -amount END"
    query = f"SELECT {signed} AS amount FROM money_transferred WHERE reason = ? ORDER BY seq"
    return [row["amount"] for row in run.sql(query, reason)]


RELAYED = returning({"b": [["a", "b"]] * 2, "c": [["a", "b", "c"]] * 2})


def test_a_broken_program_fails_its_turn_and_nothing_else():
    run = run_with(RELAYED, "def route(prices, broadcast):\n    return open('cost.csv')", DIRECT)
    assert [each.data.cost for each in run.events(ProgramEvaluated)] == [25, 20, None, 25]
    assert paid(run, "reward") == [400_000, -600_000, -480_000]
    assert simledger.state(run, "routing")["best"] == {"cost": 20, "program": RELAYED}
    assert simledger.verify(run)


def test_the_path_reward_pays_only_for_an_episodes_gain():
    run = run_with(RELAYED, RELAYED, preset="reference")
    assert paid(run, "path reward") == [160_000] * 5


def test_a_cost_below_the_optimum_fails_the_audit():
    run = run_with(RELAYED)
    raw_logs.forge(run.path, list(run.events(ProgramEvaluated))[-1].seq, cost=19.0)
    assert "below the optimum" in str(simledger.verify(run.name).checks)


def test_a_log_cannot_name_a_folder_to_read(cli):
    run = run_with(RELAYED)
    raw_logs.forge(run.path, 0, config=run.started.config | {"tasks": "."})
    for command in ("replay", "fork"):
        assert "does not hold this file" in cli(command, run.name, expect=2).err


@pytest.mark.parametrize("setting", ["tasks=.", """'broadcasts=["configs/a.json"]'"""])
def test_cloudcasts_files_are_refused_in_another_domain(cli, setting):
    Path("cost.csv").write_text("src,dest,cost\na,b,0.1\n")
    Path("configs").mkdir()
    Path("configs/a.json").write_text("{}")
    assert "--set domain=cloudcast" in cli(f"run economy --set {setting}", expect=2).err


def test_prices_without_broadcasts_are_refused(cli):
    Path("cost.csv").write_text("src,dest,cost\na,b,0.1\n")
    refusal = cli("run economy --set domain=cloudcast --set tasks=cost.csv", expect=2)
    assert "no broadcasts" in refusal.err


@pytest.mark.parametrize(
    "code",
    [
        "d = {1: 5, 2: 3}\nresult = min(d, key=d.get), sorted(d, key=d.__getitem__)",
        "seen = []\nnote = seen.append\nnote(1)\nresult = seen, list(map({1: 2}.get, [1, 3]))",
        "result = sorted(['b', 'A'], key=str.lower), set.union({1}, {2}) == {1, 2}",
        "d, xs, y = {1: 2, 3: 4}, [0, 1, 2, 3, 4], 1\ndel d[1], xs[0], xs[::2], y\nresult = d, xs",
        "def g(n):\n  if not n:\n    return\n  yield n\n  yield from g(n - 1)\n"
        "result = list(g(3)), next(g(2)), next(g(0), None)",
        "def outer():\n  def g():\n    yield 1\n  return sum(g())\nresult = outer()",
        "result = next(x for x in [1, 2, 3] if x > 1), sum(x for x in [1, 2]), "
        "'-'.join(c for c in 'ab'), dict((x, 1) for x in 'a'), sorted(x for x in {2, 1})",
        "s = {1, 2, 3}\ns.difference_update([1])\ns.intersection_update({3})\nresult = list(s)",
        "a, *b = [1, 2]\nresult = dict.fromkeys(b, float('inf')), f'{a:.1f}', (c := 2) ** c",
    ],
)
def test_the_python_that_the_prompt_promises_runs_as_python_does(code):
    exec(code, names := {})
    program = f"{code}\nassert repr(result) == {repr(names['result'])!r}, result\n{DIRECT}"
    outcome = sandbox.run_program(program, PRICES, [BROADCAST])
    assert (outcome.error, outcome.total) == (None, 25)


def test_a_method_passed_as_a_key_is_not_fined():
    run = run_with(RELAYED + "\n\nmin({1: 2}, key={1: 2}.get)")
    assert paid(run, "reward") == [400_000]
