"""Logs of format 1, which every later version must open whole. Never record these again."""

from collections import Counter
from pathlib import Path

import pytest
import raw_logs
import zstandard

import simledger
from simledger.registry import find, projections_of

FOLDER = Path(__file__).parent / "format1"
HEADS = {
    "economy": "e63c6393f29e105145194561cc6ec73f88c9a3f15b6040c02c2eb08acb4a927c",
    "latent": "bcbca6ae3ab8511a3eb00b6109783b29f3152cf885488e9f76e4255a0bab8bb6",
    "signalling": "ca2c49a2ce0f4666641f25f94dca8cdac745cb6d2b2acc9214c00e95485c69e1",
    "skills": "9f80f27fe0db6da80cc5e9a348b2dfa46a813860542b51dc7a8ab8fe1758fa9d",
}


@pytest.fixture(params=HEADS)
def run(request):
    log = Path(f"{request.param}.jsonl")
    log.write_bytes(zstandard.decompress((FOLDER / f"{log}.zst").read_bytes()))
    return simledger.load(log)


def test_it_verifies_with_nothing_skipped(run):
    report = simledger.verify(run, head=HEADS[run.name])
    assert {check.status for check in report.checks} == {"ok"}


def test_every_event_is_in_its_view(run):
    counts = Counter(event["type"].replace(".", "_") for event in raw_logs.read(run.path))
    query = " UNION ALL ".join(
        f"SELECT '{view}' AS view, {view} AS row FROM {view}" for view in counts
    )
    rows = run.sql(query.replace(" AS row", "::VARCHAR AS row"))
    assert Counter(row["view"] for row in rows) == counts
    assert all(call["prompt"] for call in run.sql("FROM calls"))


def test_every_projection_rebuilds(run):
    scenario = find(run.name)
    states = {name: simledger.state(run, name) for name in projections_of(scenario)}
    assert states[scenario.projections[0].name]
    balances = Counter()
    for payment in (event["data"] for event in raw_logs.of_type(run.path, "money.transferred")):
        balances[payment["payer"]] -= payment["amount"]
        balances[payment["payee"]] += payment["amount"]
    assert states["wealth"] == dict(balances)


def test_every_kind_of_event_is_explained(run):
    for seqs in run.index.seqs_by_type.values():
        explanation = simledger.why(run, seqs[-1])
        assert explanation.verdict and not explanation.disagreements


def test_it_replays_unless_its_scenario_has_a_new_version(run):
    if find(run.name).version == run.started.version:
        assert simledger.replay(run).head == HEADS[run.name]
    else:
        with pytest.raises(simledger.Diverged, match="version"):
            simledger.replay(run)
