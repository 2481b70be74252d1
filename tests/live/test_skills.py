from pathlib import Path

import pytest

import simledger
from simledger import portable, scenario

pytestmark = pytest.mark.live

SMALL = """
generations = 1
agents = 2
episodes = 1
candidates = 2
pairs = 3
type_bins = 2
measure_bins = 2
max_operations = 1
max_length = 40
max_tokens = 300
"""


def test_a_real_run_goes_through_the_gate_and_replays_with_the_server_stopped(cli, llama):
    Path("small.toml").write_text(SMALL)
    flags = f"--model {llama.model} --base-url {llama.url}"
    cli(f"run skills --name a --config small.toml --max-calls 5 {flags}", expect=3)
    cli(f"resume a --max-calls 200 {flags}")
    llama.stop()

    cli("replay a --out again.jsonl")
    assert Path("again.jsonl").read_bytes() == Path("runs/a/events.jsonl").read_bytes()
    cli("verify a")
    run = simledger.load("a")
    assert run.started.embedder == "all-MiniLM-L6-v2"
    tested = run.sql("SELECT edit FROM gate_decided WHERE len(pairs) = 3 AND novelty IS NOT NULL")
    assert "Trials" in cli(f"why a {tested[0]['edit']}").out
    assert run.sql("SELECT min(input_tokens) > 20 AS counted FROM calls") == [{"counted": True}]


def test_a_real_server_cuts_and_rejects(llama):
    @scenario
    async def pushing(run):
        outcomes = []
        for prompt in ("Tell a long story.", "word " * 20_000):
            with pytest.raises(simledger.UnusableReply) as caught:
                await run.chat(prompt, max_tokens=2, attempts=1)
            outcomes.append(caught.value.outcome)
        return outcomes

    run = simledger.record(pushing, model=llama.model, base_url=llama.url)
    assert run.results == {"result": ["truncated", "rejected"]}


def test_minilm_gives_the_known_cosines():
    @scenario
    async def embedding(run):
        texts = ("shade your bid to 50% of the valuation", "walk to the nearest food")
        first, *others = await run.gather(*map(run.embed, ("bid half of your value", *texts)))
        return [portable.cosine(first.vector, other.vector) for other in others]

    run = simledger.record(embedding, embedder="all-MiniLM-L6-v2")
    assert run.results["result"] == pytest.approx([0.660, 0.030], abs=0.002)
