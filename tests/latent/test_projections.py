"""`trust`, `q_tables` and `latents`, in a scenario that is not `latent`."""

import pytest

import simledger
from simledger import (
    AdviceAdopted,
    AgentReflected,
    LatentsCleared,
    LearningStarted,
    Reward,
    RewardsPaid,
)

VECTORS = {"east": [2, 0], "north": [0, 1]}


def recorded(function):
    return simledger.record(simledger.scenario(function), embedder=VECTORS.__getitem__)


async def reflect(run, text, causes=()):
    embedding = await run.embed(text)
    run.emit(AgentReflected("ada", embedding.seq), causes=[embedding, *causes])


def test_z_moves_a_fifth_of_the_way_and_keeps_length_one():
    async def turn(run):
        await reflect(run, "east")
        await reflect(run, "north")

    first, second = recorded(turn).sql("FROM latents_history ORDER BY seq")
    assert (first["z"], first["l2_change"]) == ([1, 0], None)
    assert second["z"] == pytest.approx([0.970143, 0.242536], abs=1e-6)
    assert second["cosine_to_first"] == pytest.approx(0.970143, abs=1e-6)
    assert second["l2_change"] == pytest.approx(0.244367, abs=1e-6)


@pytest.mark.parametrize(
    ("adopted", "private", "rate"), [("bo", -3, 0.2), ("ada", 1, 0.5), ("ada", 9, 0.8)]
)
def test_adoption_and_reward_speed_z_up_to_a_limit(adopted, private, rate):
    async def turn(run):
        await reflect(run, "east")
        adoption = run.emit(AdviceAdopted("go", (adopted,)))
        paid = run.emit(RewardsPaid((Reward("ada", private),)), causes=[adoption])
        await reflect(run, "north", [paid])

    assert simledger.state(recorded(turn), "latents")["ada"]["rate"] == pytest.approx(rate)


def test_a_cleared_z_is_set_anew_and_the_jump_is_measured():
    async def turn(run):
        await reflect(run, "east")
        run.emit(LatentsCleared())
        await reflect(run, "north")

    latent = simledger.state(recorded(turn), "latents")["ada"]
    assert (latent["z"], latent["cosine_to_first"], latent["updates"]) == ([0, 1], 0, 2)
    assert latent["l2_change"] == pytest.approx(2**0.5)


def test_trust_credits_only_a_cited_adoption_and_stays_in_bounds():
    async def advise(run):
        run.emit(LearningStarted(agents=("ada", "bo")))
        adoption = run.emit(AdviceAdopted("go", ("ada",)))
        run.emit(RewardsPaid((Reward("ada"), Reward("bo"))), causes=[adoption])
        run.emit(RewardsPaid((Reward("ada"), Reward("bo", standing=-5))))
        run.emit(RewardsPaid((Reward("ada", shared=20), Reward("bo"))))
        run.emit(RewardsPaid(()))

    rows = recorded(advise).sql(
        "SELECT agent, list(trust ORDER BY seq) FROM trust_history GROUP BY 1"
    )
    history = dict(row.values() for row in rows)
    assert history["ada"] == pytest.approx([0.4, 0.425, 0.425, 1, 1])
    assert history["bo"] == pytest.approx([0.4, 0.375, 0.375, 0, 0])


@pytest.mark.parametrize(
    ("actions", "next_state", "value"),
    [
        (("go",), "pit", -0.5 * 0.9 * 0.5),
        (("go", "wait"), "pit", 0),
        ((), "pit", 0),
        (("go",), None, 0),
    ],
)
def test_q_looks_ahead_to_untried_actions_but_not_past_the_end(actions, next_state, value):
    async def learn(run):
        run.emit(LearningStarted(actions=actions, q_rate=0.5, shared_weight=0.5))
        run.emit(RewardsPaid((Reward("ada", 1, -4),), "pit", "go"))
        run.emit(RewardsPaid((Reward("ada"),), "edge", "go", next_state))

    run = recorded(learn)
    table = simledger.state(run, "q_tables")["ada"]
    assert table == {"pit": {"go": -0.5}, "edge": {"go": pytest.approx(value)}}
    rows = run.sql("SELECT state, action, value FROM q_tables_history ORDER BY seq")
    assert [tuple(row.values()) for row in rows] == [(s, "go", table[s]["go"]) for s in table]
