"""Runs and studies that are legal but odd, and scenario code that raises."""

from pathlib import Path

import pytest

import simledger
from simledger import ScenarioFailed, sweep

BUGGY = """
from simledger import EditAdopted, EditProposed, Projection, on


class Ratio(Projection, name="ratio"):
    columns = {"ratio": "float"}

    @on(EditProposed)
    def proposed(self, record):
        raise ZeroDivisionError("<b>no drafts</b>")


def unsure(run, record):
    raise KeyError("reason")


"""


@pytest.fixture
def buggy(workshop_file):
    code = Path(workshop_file).read_text()
    own = "projections=[Ratio, Drafts], explanations={EditAdopted: unsure}"
    Path("buggy.py").write_text(BUGGY + code.replace("projections=[Drafts]", own))
    return simledger.record("buggy.py", name="a")


def test_a_projection_that_raises_is_named_and_the_rest_of_its_page_works(buggy, visit):
    simledger.fork("a", name="b", config={"wage": 3})
    error = "raised an error. ZeroDivisionError: <b>no drafts</b>."
    state = visit("/runs/a/state")
    assert f"The projection 'ratio' {error}" in state.words and not state.all("b")
    assert any("of=wealth" in link["href"] for link in state.all("a"))
    assert error not in visit("/runs/a/state", of="ratio", at=0).words
    assert error in visit("/runs/a/state", expect=500, format="json").words
    compared = visit("/compare", a="a", b="b").words
    assert error in compared and "The runs part at" in compared
    assert "Projections are the same" not in compared
    assert error in visit("/sql", expect=400, q="FROM ratio_history").words


def test_an_explanation_that_raises_spoils_neither_the_page_nor_the_report(buggy, visit, parse):
    event = visit(f"/runs/a/events/{buggy.seqs('edit.adopted')[0]}")
    assert event.events
    for page in event, parse(simledger.report("a").read_text("utf-8")):
        assert "cannot be explained. Its explanation raised an error. KeyError" in page.words
        assert "disagrees" not in page.words


def test_a_failed_run_says_what_ended_it(visit, parse):
    @simledger.scenario
    async def failing(run):
        raise LookupError

    with pytest.raises(ScenarioFailed):
        simledger.record(failing, name="a")
    for page in visit("/runs/a"), parse(simledger.report("a").read_text("utf-8")):
        assert "Its scenario raised LookupError" in page.words


def test_a_study_with_a_number_too_large_for_a_float_still_shows(visit):
    @simledger.scenario
    async def vast(run):
        return {"size": 10**400 if run.seed == 1 else 2}

    conditions = [{"name": "a", "model": lambda _: ""}, {"name": "b", "seeds": [2]}]
    sweep({"scenario": vast, "seeds": [1], "conditions": conditions})
    assert "vast finished" in visit("/").words
    words = visit("/studies/vast").words
    assert "size is undefined in 1 finished" in words and "value: 1 of 2 conditions" in words


def test_a_study_is_reported_by_its_object_or_its_file(workshop_file, cli):
    Path("s.toml").write_text('scenario = "workshop.py"\nseeds = [1]')
    study = sweep("s.toml", store="elsewhere", workers=1)
    assert study.head in simledger.report(study).read_text("utf-8")
    [drawn] = simledger.save_figures(study)
    assert cli("figures s.toml --store elsewhere").out.strip() == str(drawn)
    assert cli("report s.toml --store elsewhere").out.startswith("s.html")
