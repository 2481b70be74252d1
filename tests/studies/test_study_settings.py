"""A cell gets the settings and models that a lone run would, or the study is refused."""

from pathlib import Path

import pytest

import simledger
from simledger import BadInput, sweep
from simledger.registry import find

NESTED = """
from pydantic import BaseModel

from simledger import InputFile, Run, scenario


class Gate(BaseModel):
    alpha: int = 1
    beta: int = 2
    rules: InputFile | None = None


class Config(BaseModel):
    gate: Gate = Gate()
    weights: dict[str, int] = {"a": 1, "b": 2}
    map: InputFile | None = None
    more: list[InputFile] | None = None


@scenario(rules=lambda request: "1", roles=["editor"])
async def nested(run: Run, config: Config):
    return {"p": config.gate.alpha * run.seed}
"""


@pytest.fixture
def nested():
    Path("nested.py").write_text(NESTED)
    found = find("nested.py")
    return lambda **keys: {"scenario": found, "seeds": [1], **keys}


def configs(study):
    return [condition.config for condition in study.conditions]


@pytest.mark.parametrize(
    "settings",
    [{"weights": {"c": 3}}, {"weights": {"gpt-4.1": 3}}, {"weights.c": 3}, {"gate": {"beta": 5}}],
)
def test_a_setting_means_the_same_wherever_it_is_given(nested, settings):
    alone = simledger.record("nested.py", config=settings, seed=1).head
    grid = {name: [value] for name, value in settings.items()}
    designs = nested(set=settings), nested(conditions=[settings]), nested(grid=grid)
    studies = [sweep(design, name=f"s{n}") for n, design in enumerate(designs)]
    studies.append(sweep(nested(), name="typed", config=settings))
    assert [study.cells[0].head for study in studies] == [alone] * 4


def test_a_condition_keeps_the_fixed_fields_and_replaces_a_fixed_dict(nested):
    fixed = {"gate": {"alpha": 7}, "weights": {"x": 1}}
    own = {"gate": {"beta": 8}, "weights": {"y": 2}}
    [config] = configs(sweep(nested(set=fixed, conditions=[own])))
    assert (config["gate"]["alpha"], config["gate"]["beta"], config["weights"]) == (7, 8, {"y": 2})


@pytest.mark.parametrize(
    ("keys", "config", "message"),
    [
        ({"set": {"gate": {"alpha": 7}}, "grid": {"gate": [{"beta": 1}]}}, {}, "also set outside"),
        ({"grid": {"gate": [{"alpha": 3}]}}, {"gate.alpha": "9"}, "varies gate.alpha"),
        ({"grid": {"weights.a": [3]}}, {"weights": '{"b": 1}'}, "varies weights.a"),
        ({"grid": {"gate.beta": [3], "measures": ["p"]}}, {}, "above the first"),
        ({"set": {"model": "m"}}, {}, "above the first"),
    ],
)
def test_a_setting_that_would_be_lost_or_is_misplaced_is_refused(nested, keys, config, message):
    with pytest.raises(BadInput, match=message):
        sweep(nested(**keys), config=config)


def test_a_nested_factor_is_named_as_toml_reads_it(nested, cli):
    where = {"gate": {"alpha": 4}}
    paper = {"source": "S", "model": "m", "results": [{"where": where, "mean": {"p": 9}}]}
    design = nested(seeds=[1, 2], grid={"gate": {"alpha": [3, 4]}}, baseline=where, paper=paper)
    rows = [(row.baseline, row.published) for row in sweep(design).rows()]
    assert rows == [("gate.alpha=4", None), (None, 9)]
    # Its measure is called p, as a column of the table is.
    assert "\ngate.alpha=3 " in cli("results nested").out


def test_every_file_lies_beside_the_study_and_null_is_none(nested):
    Path("lab").mkdir()
    Path("nested.py").rename("lab/nested.py")
    Path("lab/w.txt").write_text("words")
    Path("lab/s.toml").write_text(
        'scenario = "nested.py"\nseeds = [1]\n[set]\ngate.rules = "w.txt"\nmore = ["w.txt"]\n'
        '[grid]\nmap = ["null", "w.txt"]'
    )
    without, with_map = configs(sweep("lab/s.toml", workers=1))
    assert without["map"] is None
    assert [with_map["map"]] == [with_map["gate"]["rules"]] == with_map["more"] != [None]


def test_a_model_for_one_role_keeps_the_file_s_others(nested, serve, cli):
    design, url = nested(model={"default": "big", "editor": "bigger"}), serve(lambda _: "1").url
    options = {"base_url": url, "embedder": "lexical"}
    assert sweep(design, model={"editor": "rules"}, **options).models == "big, editor=rules"
    assert "rule-based players" in cli("results nested@editor=rules").out
    assert sweep(design, model="rules").models == "rules"


@pytest.mark.parametrize(
    "keys", [{"grid": {"model": ["a", "b"]}}, {"conditions": [{"model": "a", "gate.beta": 3}]}]
)
def test_a_dry_run_takes_neither_the_name_nor_the_labels_of_the_real_models(nested, keys):
    study = sweep(nested(**keys), model="rules")
    assert study.name == "nested@rules"
    assert ["model" in condition.factors for condition in study.conditions] == [False]


def test_a_plot_takes_a_nested_setting_and_a_misspelt_one_is_named(nested, cli):
    plots = [{"x": "gate.beta", "y": "p"}, {"x": "gate.bta", "y": "p"}, {"x": "map", "y": "q"}]
    study = sweep(nested(plots=plots))
    assert [[point["x"] for point in study.points(plot)] for plot in study.plots] == [[2], [], []]
    notes = " ".join(cli("results nested --format json").json["notes"])
    assert "'gate.bta'. Did you mean 'gate.beta'?" in notes and "no measure 'q'" in notes
