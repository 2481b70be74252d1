"""The command line as a newcomer meets it, mistakes and all."""

import json
import shutil
import subprocess
import sys
import tomllib
from hashlib import sha256
from pathlib import Path

import pytest
import raw_logs
from viewer import workshop

import simledger

SETTINGS = """
from typing import Literal
from pydantic import BaseModel
from simledger import InputFile, scenario

class Inner(BaseModel):
    depth: int = 1
    width: int = 2

class Config(BaseModel):
    label: str = ""
    level: Literal[1, 2] = 1
    cap: int | None = 3
    names: set[str] = set()
    inner: Inner = Inner()
    notes: InputFile | None = None

@scenario
async def settings(run, config: Config):
    print("chatter")
    return {"text": config.notes and config.notes.text}
"""


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_replay_out_gives_the_same_bytes(cli, auction_file):
    head = cli("run auction.py --name a --set rounds=3 --format json").json["head"]
    assert head in cli("replay a --out again.jsonl").out
    assert Path("again.jsonl").read_bytes() == Path("runs/a/events.jsonl").read_bytes()
    for path in ("runs/a", "runs/a/events.jsonl", "again.jsonl"):
        assert cli(f"show {path} --format json").json["head"] == head
    assert cli("state a wealth --format json").json == {"ada": -15, "house": 15}
    assert [row["run"] for row in cli("ls --format json").json] == ["a"]


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        (
            "The lot is",
            "The item is",
            ["at event 1 ", "-data.content: The lot", "+data.content: The item"],
        ),
        ("best.data.amount,", "best.data.amount - 1,", ["money.transferred", "+data.amount: 4"]),
        ("schema=Offer", "schema=Offer, temperature=0.2", ["+data.params.temperature: 0.2"]),
        ("range(config.rounds)", "range(config.rounds + 1)", ["run.finished"]),
        ("best = max", "best = mox", ["NameError"]),
        ("@scenario(", "@scenario(version=2, ", ["version 1", "version 2"]),
    ],
)
def test_changed_code_diverges_at_its_first_event(cli, auction_file, old, new, shown):
    cli("run auction.py --name a")
    auction_file.write_text(auction_file.read_text().replace(old, new))
    assert "--scenario" in cli("replay a", expect=2).err
    err = cli("replay a --scenario auction.py", expect=1).err
    assert [words for words in shown if words not in err] == []


def test_a_log_never_chooses_code_or_a_file(cli, monkeypatch):
    Path("settings.py").write_text(SETTINGS + "open('loaded', 'w').close()\n")
    Path("secret.txt").write_text("secret")
    cli("run settings.py --name a")
    Path("elsewhere").mkdir()
    notes = Path("runs/a/run.json")
    notes.write_text(notes.read_text().replace("settings.py", "../settings.py"))
    monkeypatch.chdir("elsewhere")
    cli("replay ../runs/a", expect=2)
    assert "skipped" in cli("verify ../runs/a").out
    cli("sql 'SHOW TABLES' --store ../runs")
    assert not Path("loaded").exists()
    log = Path("../runs/a/events.jsonl")
    config = raw_logs.read(log)[0]["data"]["config"] | {"notes": "../secret.txt"}
    raw_logs.forge(log, 0, config=config)
    for command in ("replay", "fork"):
        assert (
            "does not hold" in cli(f"{command} ../runs/a --scenario ../settings.py", expect=2).err
        )


def test_settings_come_from_toml_and_flags(cli):
    Path("settings.py").write_text(SETTINGS)
    Path("s.toml").write_bytes('\ufefflabel = "toml"\r\n[inner]\r\ndepth = 5\r\n'.encode())
    flags = """--set label=007 --set level=2 --set cap=null --set 'names=["b","a"]'"""
    flags += " --set inner.width=9"
    assert cli(f"run settings.py --config s.toml {flags} --format json").json["config"] == {
        **{"label": "007", "level": 2, "cap": None, "names": ["a", "b"]},
        **{"inner": {"depth": 5, "width": 9}, "notes": None},
    }
    assert "'inner.depth'" in cli("run settings.py --set inner.dept=1", expect=2).err


def test_a_choice_may_be_typed_in_another_case(cli):
    made = cli("run signalling --set rounds=2 --set memory=CodeBook --format json").json
    assert made["config"]["memory"] == "codebook"


def test_an_input_file_is_logged_by_content_not_path(cli):
    Path("settings.py").write_text(SETTINGS)
    for name in ("one.txt", "two.txt"):
        Path(name).write_text("héllo", "utf-8")
    runs = [
        cli(f"run settings.py --set notes={name} --format json").json
        for name in ("one.txt", "two.txt")
    ]
    assert (runs[0]["head"], runs[0]["results"]) == (runs[1]["head"], {"text": "héllo"})
    Path("one.txt").unlink()
    cli("replay settings-1")
    assert cli("fork settings-1 --set level=2 --format json").json["results"] == {"text": "héllo"}
    Path("two.txt").write_text("héllo", "utf-16")
    assert "UTF-8" in cli("run settings.py --set notes=two.txt", expect=2).err


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run skils", "Did you mean 'skills'?"),
        ("run auction", "Did you mean 'auction.py'?"),
        ("run missing.py", "missing.py cannot be read"),
        ("run broken.py", "SyntaxError"),
        ("run empty.py", "defines no scenario"),
        ("run eager.py", "__main__"),
        ("run bare.py", "no rule-based players"),
        ("run skills --set generatons=3", "Did you mean 'generations'?"),
        ("run skills --set generations=many", "generations cannot be 'many'"),
        ("run skills --set generations=0", "greater than or equal to 1"),
        ("run skills --set margin=nan", "margin"),
        ("run skills --set market=stock", "'auction' or 'cournot'"),
        ("run skills --set generations", "K=V"),
        ("run skills --config broken.py", "not valid TOML"),
        ("run skills --config missing.toml", "missing.toml cannot be read"),
        ("run skills --model edtor=rules", "Did you mean 'editor'?"),
        ("run skills --model gpt-4o-mini", "OPENAI_API_KEY is not set"),
        ("run skills --model m --base-url localhost:1", "must look like"),
        ("run skills --base-url http://127.0.0.1:1/v1", "--model"),
        ("run skills --concurrency 0", "1 to 1000"),
        ("run skills --budget -1", "from 0 up"),
        ("run skills --budget nan", "from 0 up"),
        ("run skills --price m=cheap", "two numbers"),
        ("run skills --seed 99999999999999999999", "64 bits"),
        ("run skills --name first", "in use"),
        ("run skills --name ../out", "cannot name a run"),
        ("run skills --name /tmp/out", "cannot name a run"),
        ("run skills --name ''", "cannot name a run"),
        ("run skills --store auction.py", "is a file"),
        ("replay frist", "Did you mean 'first'?"),
        ("replay first --out runs/first/events.jsonl", "never overwritten"),
        ("replay first --out auction.py", "another kind of file"),
        ("state first welth", "Did you mean 'wealth'?"),
        ("state first wealth --at 9999", "no event 9999"),
        ("why first 9999", "no event 9999"),
        ("why first 5 --what-if", "no decision"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, auction_file, command, words):
    cli("run auction.py --name first")
    source = auction_file.read_text()
    Path("broken.py").write_text("def (")
    Path("empty.py").write_text("")
    Path("eager.py").write_text(source + "import simledger\nsimledger.record(auction)\n")
    Path("bare.py").write_text(source.replace("@scenario(", "@scenario # "))
    before = files()
    assert words in cli(command, expect=2).err
    assert files() == before


def test_ls_names_a_damaged_run_and_lists_the_rest(cli, auction_file):
    cli("run auction.py --name good")
    shutil.copytree("runs/good", "runs/bad")
    Path("runs/bad/events.jsonl").write_text("nonsense\n")
    listed = cli("ls --format json", expect=1).json
    assert [(row["run"], row["status"]) for row in listed] == [
        ("bad", "unreadable"),
        ("good", "finished"),
    ]


def test_the_store_can_come_from_the_environment(cli, auction_file, monkeypatch):
    monkeypatch.setenv("SIMLEDGER_STORE", "elsewhere")
    cli("run auction.py --name a")
    assert simledger.load("a").path == Path("elsewhere/a/events.jsonl").absolute()


def test_scenarios_prints_settings_with_their_defaults(cli):
    listed = {each["name"]: each for each in cli("scenarios --format json").json}
    assert listed["skills"]["settings"]["gate"]["default"] == "holm"
    shutil.copy(workshop.__file__, "w.py")
    text = Path("w.py").read_text("utf-8")
    Path("w.py").write_text(
        text.replace("@scenario(", '@scenario(rules_defaults={"wage": 3}, '), "utf-8"
    )
    assert "10 (rules: 3)" in cli("scenarios w.py").out


def test_starting_up_imports_nothing_heavy():
    code = "import sys, simledger.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"altair", "duckdb", "fastapi", "numpy", "openai", "pydantic", "rich", "scipy"}
    assert not heavy & set(loaded.stdout.split())


def test_a_run_ends_by_naming_unusable_replies_and_unused_models(cli, serve, auction_file):
    server = serve(lambda request: '{"amount": 5}' if len(server.requests) > 2 else "no")
    outcome = cli(f"run auction.py --model m --model offer=big --base-url {server.url}")
    assert "2 invalid" in outcome.out
    assert "'offer'" in outcome.err


def test_code_that_came_with_a_run_is_never_loaded_unasked(cli, auction_file):
    cli("run auction.py --name theirs")
    code = b"open('loaded', 'w').close()\n"
    for place in ("runs/theirs/s.py", "runs/s.py"):
        Path(place).write_bytes(code)
        source = {"path": place, "sha256": sha256(code).hexdigest()}
        Path("runs/theirs/run.json").write_text(json.dumps({"source": source}))
        cli("sql 'SHOW TABLES'")
        cli("replay theirs", expect=2)
    assert not Path("loaded").exists()


def test_setting_part_of_a_nested_setting_keeps_the_rest(cli):
    Path("nested.py").write_text(
        "from __future__ import annotations\n"
        "import pydantic, simledger\n"
        "print('chatter')\n"
        "class Config(pydantic.BaseModel):\n"
        "    gate: simledger.Gate = simledger.Gate('margin', margin=3)\n"
        "    weights: dict[str, int] = {'x': 1, 'y': 2}\n"
        "    note: str | None = 'hello'\n"
        "@simledger.scenario\n"
        "async def nested(run: NotImported, config: Config): pass\n"
    )
    flags = "--set gate.alpha=0.01 --set weights.x=3 --set note=null"
    assert cli(f"run nested.py --name a {flags} --format json").json["config"] == {
        "gate": {"rule": "margin", "margin": 3, "alpha": 0.01, "novelty_weight": 0},
        "weights": {"x": 3, "y": 2},
        "note": None,
    }
    assert simledger.fork("a", config={"weights": {"z": 1}}).started.config["weights"] == {"z": 1}
    assert cli("verify a --format json").json["ok"]
    assert "gate.rul" in cli("run nested.py --set gate.rul=none", expect=2).err


def test_a_projection_that_raises_is_named_by_its_line(cli, auction_file):
    broken = """
import simledger
class Broken(simledger.Projection):
    @simledger.on(OfferMade)
    def made(self, record):
        self.total += 1
@scenario(projections=[Broken], """
    auction_file.write_text(auction_file.read_text().replace("@scenario(", broken))
    cli("run auction.py --name a")
    err = cli("state a broken", expect=1).err
    assert "in auction.py, line" in err and "AttributeError" in err


def test_setting_one_entry_of_a_dict_keeps_keys_that_hold_a_dot(cli):
    Path("priced.py").write_text(
        "import pydantic, simledger\n"
        "class Config(pydantic.BaseModel):\n"
        "    weights: dict = {'gpt-4.1': 1, 'x': 2}\n"
        "@simledger.scenario\n"
        "async def priced(run, config: Config): pass\n"
    )
    for assignment, weights in (
        ("x=new", {"gpt-4.1": 1, "x": "new"}),
        ("gpt-4.1=new", {"gpt-4.1": "new", "x": 2}),
    ):
        ran = cli(f"run priced.py --set weights.{assignment} --format json")
        assert ran.json["config"] == {"weights": weights}


def test_one_entry_of_a_dict_with_number_keys_can_be_set(cli):
    Path("levels.py").write_text(
        "import pydantic, simledger\n"
        "class Config(pydantic.BaseModel):\n"
        "    prizes: dict[int, int] = {1: 10, 2: 20}\n"
        "@simledger.scenario\n"
        "async def levels(run, config: Config): pass\n"
    )
    ran = cli("run levels.py --name a --set prizes.1=5 --set prizes.3=30 --format json")
    assert ran.json["config"] == {"prizes": {"1": 5, "2": 20, "3": 30}}
    forked = simledger.fork("a", config={"prizes.2": 7})
    assert forked.started.config == {"prizes": {"1": 5, "2": 7, "3": 30}}


def test_the_version_is_the_projects(cli):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    assert cli("--version").out == f"simledger {project['project']['version']}\n"


def test_a_formats_own_name_is_a_suffix_too(cli, auction_file):
    simledger.sweep({"scenario": "auction.py", "seeds": [1]}, name="s", workers=1)
    for name in "a.md", "a.markdown":
        cli(f"results s --out {name}")
    assert Path("a.markdown").read_bytes() == Path("a.md").read_bytes()
    assert "End a.txt in .json" in cli("sql --out a.txt", "FROM runs", expect=2).err
