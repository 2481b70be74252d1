import pytest

import simledger
from simledger.scenarios.economy.events import Born, TaskScored

pytestmark = pytest.mark.live


def test_maths_trains_a_team_on_a_real_server_and_replays_without_it(llama):
    config = {"episodes": 2, "test_size": 1, "max_steps": 2, "max_tokens": 16, "temperature": 0}
    config |= {"birth_every": 2, "births": 1, "p_periodic": 1}
    run = simledger.record("economy", config=config, model=llama.model, base_url=llama.url)
    llama.stop()
    assert {row["role"] for row in run.sql("SELECT role FROM calls")} >= {"waker", "editor"}
    assert len(list(run.events(TaskScored))) == 4
    assert any(born.data.parent for born in run.events(Born))
    assert simledger.verify(simledger.replay(run))
