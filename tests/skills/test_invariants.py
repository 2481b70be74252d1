import pytest
import raw_logs

import simledger

SEVEN_SKILLS = [{"condition": "always", "strategy": "Wait."}] * 7


def breaches(run, check):
    return next(each.detail for each in simledger.verify(run).checks if each.name == check)


@pytest.mark.parametrize(
    ("tag", "changes", "check", "words"),
    [
        ("edit.proposed", {"before": "1. Another."}, "edits", "does not start from the incumbent"),
        ("edit.proposed", {"after": "1. Harmless."}, "edits", "shows another text"),
        ("edit.proposed", {"skills": SEVEN_SKILLS}, "edits", "too many skills"),
        ("pair.evaluated", {"snapshot": 2, "incumbent_snapshot": 2}, "pairs", "outside the window"),
        ("pair.evaluated", {"snapshot": 0, "incumbent_snapshot": 0}, "pairs", "outside the window"),
        ("pair.evaluated", {"incumbent_seed": 1}, "pairs", "different draws"),
        ("money.transferred", {"amount": 1}, "bids", "did not pay the highest bid"),
        ("money.transferred", {"payer": "house"}, "bids", "did not pay the highest bid"),
    ],
)
def test_verify_names_a_forged_event(evolve, tag, changes, check, words):
    run = evolve(window=1)
    assert simledger.verify(run)
    seq = run.seqs(tag)[-1]
    raw_logs.forge(run.path, seq, **changes)
    assert not simledger.verify(run)
    assert breaches(run, check).startswith(f"event {seq}: ")
    assert words in breaches(run, check)


def test_verify_catches_a_payment_that_leaves_out_a_bid(evolve):
    run = evolve(market="cournot", generations=1)
    events = raw_logs.read(run.path)
    events[run.seqs("money.transferred")[0]]["causes"].pop()
    raw_logs.write_chained(run.path, events)
    assert "cites 3 agents' bids" in breaches(run, "bids")
