import pytest
import raw_logs

import simledger

pytestmark = pytest.mark.live


def test_a_real_model_plays_every_memory_and_the_runs_replay_with_no_server(llama):
    memories = ("memory_only", "env_board", "scratchpad", "codebook", "codebook_meta")
    runs = [
        simledger.record(
            "signalling",
            config={"memory": memory, "rounds": 2, "warm_up": 1, "max_tokens": 200},
            model=llama.model,
            base_url=llama.url,
        )
        for memory in memories
    ]
    llama.stop()
    for run in runs:
        simledger.replay(run, out=f"{run.name}.jsonl")
        assert raw_logs.read(f"{run.name}.jsonl") == raw_logs.read(run.path)
        assert simledger.verify(run)
        assert run.seqs("guess.made"), f"no round of {run.started.config['memory']} was valid"
    assert any(run.seqs("memory.changed") for run in runs)
