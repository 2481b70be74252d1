"""An error's remedies are data. Python and the command line each word them, and nothing else."""

import ast
import pickle
import re
from collections import Counter
from pathlib import Path

import pytest

import simledger

ROOT = Path(__file__).parent.parent
SAYING = """
import simledger

@simledger.scenario(rules=lambda request: "Yes.")
async def saying(run):
    await run.chat({prompt!r})
"""


def test_a_prompt_in_an_error_stays_as_it_was_written(cli):
    Path("saying.py").write_text(SAYING.format(prompt="--seed 1"))
    simledger.record("saying.py", name="a")
    Path("saying.py").write_text(SAYING.format(prompt="seed=1"))
    with pytest.raises(simledger.Diverged) as raised:
        simledger.replay("a", "saying.py")
    shown = cli("replay a --scenario saying.py", expect=1).err
    for message in (str(raised.value), shown):
        assert re.search(r"\n-.*--seed 1.*\n\+.*seed=1", message)
    assert ("`simledger.fork()`" in str(raised.value), "`simledger fork`" in shown) == (True, True)


def test_advice_on_a_setting_works_as_it_is_given(cli):
    Path("sums.csv").write_text("".join(f"{n}+{n}?,{2 * n}\n" for n in range(9)))
    with pytest.raises(simledger.BadInput) as raised:
        simledger.record("economy", config={"tasks": "sums.csv"})
    keywords = eval(f"dict({str(raised.value).rpartition('add ')[2].rstrip('.')})")
    assert keywords == {"config": {"column_names": ["question", "answer"]}}
    flag = cli("run economy --set tasks=sums.csv", expect=2).err.rpartition("add ")[2].rstrip(".\n")
    cli(f"run economy --set tasks=sums.csv {flag} --max-calls 0", expect=3)


def test_a_stop_has_its_remedies_as_data_even_from_another_process(cli, auction_file):
    with pytest.raises(simledger.OverBudget) as raised:
        simledger.record("auction.py", name="a", max_calls=1)
    remedies = pickle.loads(pickle.dumps(raised.value)).remedies
    assert [each.name for each in remedies] == ["max_calls", "resume"]
    Path("s.toml").write_text('scenario = "auction.py"\nseeds = [1]\n')
    assert "Raise --max-calls" in cli("sweep s.toml --max-calls 1", expect=3).err


def trees(*folders):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        yield path, ast.parse(path.read_text("utf-8"))


def test_no_layer_below_the_app_knows_a_flag():
    flagged = [
        (path.name, node.value)
        for path, tree in trees("engine", "events", "projections", "replay")
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and re.search(r"(?<!\w)--[a-z]", str(node.value))
    ]
    assert flagged == []


def test_no_two_classes_share_a_name():
    sources = trees("app", "engine", "events", "projections", "replay")
    names = Counter(n.name for _, tree in sources for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
