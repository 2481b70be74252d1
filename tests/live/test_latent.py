import pytest

import simledger

pytestmark = pytest.mark.live


def test_a_real_model_and_minilm_record_and_replay(cli, llama):
    settings = "--set episodes=2 --set steps=1 --set map_view=text --set max_tokens=90"
    settings += " --set decoder=nearest"
    cli(f"run latent --name a {settings} --model {llama.model} --base-url {llama.url}")
    llama.stop()
    cli("replay a")
    cli("verify a")
    run = simledger.load("a")
    assert run.started.embedder == "all-MiniLM-L6-v2"
    assert run.results["abstentions"] < 10
    assert {len(latent["z"]) for latent in simledger.state(run, "latents").values()} == {384}
    assert len(simledger.state(run, "memory")[0]["vector"]) == 5 + 2 * 384
    assert run.results["words_same_if_swapped"] < 1


def test_a_real_server_without_vision_is_told_to_use_text(cli, llama):
    outcome = cli(f"run latent --model {llama.model} --base-url {llama.url}", expect=2)
    assert "map_view=text" in outcome.err
