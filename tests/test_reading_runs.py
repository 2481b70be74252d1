"""Reading a store runs nothing else, and SQL gives the right rows or an error."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

import simledger
from simledger import BadInput, DamagedLog, Event, definition, scenario

MARKET = """
import simledger

open("loads", "a").write("x")

class Sold(simledger.Event, tag="thing.sold"):
    price: float

class Price(simledger.Projection):
    columns = {"price": "float"}

    @simledger.on(Sold)
    def note(self, record):
        self.last = record.data.price

    def history(self, record):
        yield (self.last,)

@simledger.scenario(projections=[Price])
async def market(run):
    run.emit(Sold(2.6))
"""


def loads():
    return len(Path("loads").read_text())


def test_a_script_is_loaded_only_when_it_is_named(cli):
    Path("script.py").write_text(
        MARKET + "if __name__ == '__main__':\n    simledger.record(market, name='a')"
    )
    runpy.run_path("script.py", run_name="__main__")
    del definition.defined["market"]  # as in another process
    for command in (
        "sql 'SELECT 1'",
        "sql 'FROM calls'",
        "ls",
        "show a",
        "state a wealth",
        "diff a a",
    ):
        cli(command)
    for command in ("verify a", "why a 2", "sql 'SHOW TABLES'"):
        outcome = cli(command)
        assert "--scenario script.py" in " ".join((outcome.out + outcome.err).split()), command
    for command in ("replay a", "fork a", "state a price", "sql 'FROM price_history'"):
        assert "--scenario script.py" in cli(command, expect=2).err
    assert loads() == 1
    query = "sql 'SELECT price FROM price_history' --scenario script.py --format json"
    assert (cli(query).json, loads()) == ([{"price": 2.6}], 2)


def test_a_scenarios_file_is_loaded_once_and_only_for_its_own_history(cli):
    Path("market.py").write_text(MARKET)
    for name in "ab":
        cli(f"run market.py --name {name}")
    for query in ("SELECT 1", "FROM runs", "FROM thing_sold", "FROM wealth_history"):
        cli("sql", query)
    assert loads() == 2
    assert (len(simledger.sql("FROM price_history")), loads()) == (2, 3)


def test_a_history_never_lacks_the_runs_of_an_edited_file():
    Path("market.py").write_text(MARKET)
    for name in "ab":
        simledger.record("market.py", name=name)
    Path("market.py").write_text(MARKET + "# a comment\n")
    simledger.record("market.py", name="c")
    query = "SELECT run FROM price_history ORDER BY run"
    with pytest.raises(BadInput, match=r"lack the rows of a.*scenario="):
        simledger.sql(query)
    assert [row["run"] for row in simledger.sql(query, scenario="market.py")] == ["a", "b", "c"]
    assert [row["run"] for row in simledger.sql(query, runs=["c"])] == ["c"]


def test_a_history_keeps_its_fractions_beside_one_of_whole_numbers():
    Path("market.py").write_text(MARKET)
    Path("whole.py").write_text(
        MARKET.replace("float", "int").replace("2.6", "7").replace("def market", "def whole")
    )
    simledger.record("whole.py", name="a")
    simledger.record("market.py", name="b")
    rows = simledger.sql("SELECT price FROM price_history ORDER BY run")
    assert [row["price"] for row in rows] == [7, 2.6]


class Score(BaseModel):
    score: int | float | str = 0


class Scored(Event, tag="thing.scored"):
    score: int


class Graded(Event, tag="thing.scored"):
    score: str


@scenario
async def scoring(run, config: Score):
    return {"score": config.score}


def values(query, *parameters):
    return [next(iter(row.values())) for row in simledger.sql(query, *parameters)]


def test_results_are_numbers():
    for score in (9.5, 100, 2.6):
        simledger.record(scoring, config={"score": score})
    assert values("SELECT results.score FROM runs ORDER BY results.score DESC") == [100, 9.5, 2.6]
    assert values("SELECT max(r.config.score) FROM runs r") == [100]
    assert values("SELECT count(*) FROM runs WHERE results.score = 3") == [0]
    assert values("SELECT count(*) FROM runs WHERE (results -> 'score') = 3") == [0]
    assert values("SELECT count(*) FROM runs WHERE (results -> 'score') IN (3, 10)") == [0]
    assert values("SELECT count(*) FROM runs WHERE (results -> 'score') = ?", 3) == [0]
    assert values("SELECT count(*) FROM runs WHERE (results -> 'score') >= $1", 10) == [1]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT max(score) FROM thing_scored WHERE run = 'a'",
        "SELECT max(score) FROM thing_scored WHERE run = ?",
        "SELECT max(score) FROM thing_scored WHERE run = $1",
        "SELECT 1; SELECT max(score) FROM thing_scored WHERE run = 'a'",
        "CREATE TABLE t AS FROM thing_scored; SELECT max(score) FROM t WHERE run = 'a'",
        "SELECT max(#5) FROM thing_scored WHERE run = 'a'",
        "SELECT max(COLUMNS('sco.*')) FROM thing_scored WHERE run = 'a'",
        "SELECT list_max(list(score)) FROM thing_scored WHERE run = 'a'",
        "SELECT list_sort(list(score))[-1] FROM thing_scored WHERE run = 'a'",
        "SELECT first(score ORDER BY score DESC) FROM thing_scored WHERE run = 'a'",
        "SELECT score FROM thing_scored WHERE run = 'a' QUALIFY rank() OVER (ORDER BY score) = 2",
        "SELECT max(score) OVER () FROM thing_scored WHERE run = 'a' LIMIT 1",
        "SELECT a FROM (PIVOT (SELECT run, score FROM thing_scored) ON run USING max(score))",
        "SELECT score FROM thing_scored JOIN 'runs.csv' USING (run) ORDER BY score DESC LIMIT 1",
    ],
)
def test_a_field_that_another_run_gives_as_text_is_never_sorted_as_text(query):
    @scenario
    async def mixed(run):
        for event in [Scored(9), Scored(10)] if run.seed else [Graded("good")]:
            run.emit(event)

    Path("runs.csv").write_text("run,group\na,first\n")
    parameters = ["a"] * ("?" in query or "$" in query)
    simledger.record(mixed, seed=1, name="a")
    assert values(query, *parameters) == [10]
    simledger.record(mixed, name="b")
    with pytest.raises(BadInput, match="::DOUBLE"):
        values(query, *parameters)
    assert values("SELECT max(score::DOUBLE) FROM thing_scored WHERE run = 'a'") == [10]


class Said(Event, tag="thing.said"):
    value: Any


def test_a_fraction_in_a_field_of_no_fixed_type_is_never_rounded():
    @scenario
    async def saying(run):
        run.emit(Said(2.6))

    simledger.record(saying)
    conditions = (
        "value = 3",
        "s.value IN (3, 4)",
        '"value" BETWEEN 3 AND 4',
        "value >= 3",
        "CASE value WHEN 3 THEN true ELSE false END",
        "json_extract(value, '$') = 3",
        "value = ?",
        "value != 2.6",
        "value::DOUBLE != 2.6",
        "CAST(value AS INT) != 3",
    )
    assert values(f"SELECT [{', '.join(conditions)}] FROM thing_said s", 3) == [[False] * 10]
    with pytest.raises(BadInput, match="::DOUBLE"):
        simledger.sql("FROM thing_said JOIN (SELECT 3 AS value) USING (value)")


class Learned(Event, tag="value.learned", omit_defaults=True):
    q: int
    Q: int
    rate: float = 0.5


def test_defaults_letter_case_and_odd_folders():
    @scenario(rules=lambda request: "Yes.")
    async def learning(run):
        run.emit(Learned(1, 2))
        await run.chat("Well?")

    for name in ("a:b", "c#d"):
        simledger.record(learning, name="a").folder.rename(f"runs/{name}")
    assert values("SELECT run FROM calls ORDER BY run") == ["a:b", "c#d"]
    assert values("SELECT DISTINCT (role, params, tool_calls)::VARCHAR FROM llm_called") == (
        values("SELECT DISTINCT ('default', '{}'::JSON, []::JSON[])::VARCHAR")
    )
    assert values('SELECT DISTINCT "order" FROM run_started') == ["request"]
    assert values("SELECT DISTINCT [q_1, Q_2, rate] FROM value_learned") == [[1, 2, 0.5]]
    with pytest.raises(BadInput, match="Q_2"):
        simledger.sql('SELECT "Q" FROM value_learned')


@pytest.mark.parametrize("paid_for", ["replies", "a function", "effects"])
def test_a_finished_log_that_was_cut_is_damaged_and_costs_no_more(serve, paid_for):
    server, searches = serve(lambda request: "Yes."), []

    @scenario
    async def talking(run):
        for n in range(20):
            is_chat = paid_for != "effects"
            await (run.chat(str(n)) if is_chat else run.effect(searches.append, n, rerun=False))

    options = {"model": "m", "base_url": server.url, "prices": {"m": (1, 2)}, "budget": 1}
    if paid_for == "a function":
        options = {"model": lambda request: searches.append(request) or "Yes."}
    run = simledger.record(talking, name="a", **options)
    assert values("SELECT count(*) FROM events WHERE data ->> 'request' IS NOT NULL") == [20]
    run.path.write_bytes(b"".join(run.path.read_bytes().splitlines(keepends=True)[:9]))
    for read in (
        lambda: simledger.sql("SELECT count(*) FROM calls"),
        lambda: simledger.load("a"),
        lambda: simledger.resume("a", **options),
    ):
        with pytest.raises(DamagedLog, match="cut short"):
            read()
    assert not simledger.verify("a")
    assert len(server.requests) + len(searches) == 20


CELL = """
import logging, sys
sys.modules["ipywidgets"] = None
import simledger

@simledger.scenario(rules=lambda request: "Yes.")
async def talking(run):
    print("asking", flush=True)
    logging.warning("asking")
    display("asking")
    await run.gather(run.chat("One?"), run.chat("Two?"))

run = simledger.replay(simledger.record(talking))
query = "SELECT max(prompt) AS last FROM calls ORDER BY 1"
print("rows", [row["last"] for row in (*run.sql(query), *simledger.sql(query))])
"""


def test_queries_work_in_a_jupyter_kernel_without_widgets(tmp_path):
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpec

    manager, messages = KernelManager(), []
    launch = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=launch, language="python")
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        reply = client.execute_interactive(CELL, timeout=120, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"].get("evalue")
    assert "rows ['Two?', 'Two?']" in "".join(m["content"].get("text", "") for m in messages)
