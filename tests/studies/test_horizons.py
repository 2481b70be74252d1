"""A sample with a horizon ends that many calls after the change, and is a run like any other."""

import pytest
from shop import by_seed, priced

import simledger
from simledger import BadInput, LlmCalled, Stopped

CALLS = "calls=SELECT count(*) FROM calls"


@simledger.scenario(rules=lambda request: str(request.random().randrange(1000)))
async def rounds(run):
    for turn in range(3):
        await run.gather(*(run.chat(f"Round {turn}, seat {seat}.") for seat in range(4)))
    return {"rounds": 3}


def test_only_the_calls_within_the_horizon_are_bought(serve):
    server = serve(by_seed)
    run = simledger.record(rounds, model=priced(server))
    server.requests.clear()
    asked = {"reply": "0", "samples": 6, "horizon": 2, "measure": CALLS, "model": priced(server)}
    seq = run.seqs(LlmCalled.tag)[4]
    assert simledger.what_if(run, seq, **asked, dry_run=True).calls == 24
    with pytest.raises(Stopped):
        simledger.what_if(run, seq, **asked, max_calls=5)
    study = simledger.load_study(simledger.what_if(run, seq, **asked, max_calls=99).study)
    assert {cell.measures["calls"] for cell in study.cells} == {7}
    assert len(server.requests) == 12
    assert simledger.replay_study(study)
    assert simledger.verify_study(study)


def test_in_arrival_order_the_calls_in_flight_at_the_change_finish():
    run = simledger.record(rounds, order="arrival")
    where = f"seq = {run.seqs(LlmCalled.tag)[4]}"
    result = simledger.what_if(run, where=where, append="0", horizon=1, measure=CALLS)
    assert {cell.measures["calls"] for cell in simledger.load_study(result.study).cells} == {8}


@pytest.mark.parametrize(
    ("given", "message"), [({"horizon": 2}, "has no results"), ({"horizon": -1}, "number of calls")]
)
def test_bad_input(given, message):
    with pytest.raises(BadInput, match=message):
        simledger.what_if(simledger.record(rounds), where="true", append="0", **given)
