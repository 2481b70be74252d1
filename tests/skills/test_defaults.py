"""At the default sizes a gate adopts a truly better edit and no noise, whatever the model."""

import re
import runpy
from pathlib import Path

import pytest
from fake_server import completion

import simledger
from simledger.scenarios import skills
from simledger.scenarios.skills.rules import rules

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/skills_gates.py"))
GAMES, offering = BENCHMARK["OFFERS"], BENCHMARK["offering"]


def record(game, strategies, **config):
    model = offering(game, strategies)
    return simledger.record("skills", config=GAMES[game][0] | config, model=model)


@pytest.mark.parametrize("game", GAMES)
def test_a_truly_better_edit_is_adopted_from_among_noise(game):
    _, better, noise = GAMES[game]
    run = record(game, [*noise[:2], better], generations=3 if game == "auction" else 1)
    libraries = simledger.state(run, "libraries").values()
    assert [agent["library"].endswith(better) for agent in libraries] == [True] * len(libraries)
    assert run.results.get("final_distance", 0) == pytest.approx(0, abs=1e-9)
    assert "note" not in run.results


@pytest.mark.parametrize("game", GAMES)
def test_noise_is_not_adopted_and_the_summary_says_what_could_have_been(game, logged):
    run = record(game, GAMES[game][2], generations=2)
    assert any(gate["standard_error"] for gate in logged(run, "gate.decided"))
    assert run.results["adoptions"] == 0
    assert f"true gain of about {run.results['detectable_gain']:.2g} " in run.results["note"]


def test_the_detectable_gain_passes_about_four_times_in_five():
    class Noisy(skills.Game):
        rules, first_strategy = "Say a number.", "Say 0."
        pairs, margin = 30, 0.1

        async def play(self, players, random):
            said = await players[0].act("Your number?", parse=float)
            return [said + (said != 0) * random.gauss(0, 1)]

    @simledger.scenario(**skills.PARTS)
    async def noisy(run: simledger.Run, config: skills.Settings):
        return await skills.evolve(run, config, Noisy())

    config = {"agents": 1, "generations": 15, "episodes": 1, "notes": 0}
    results = simledger.record(noisy, config=config, model=offering("noisy", ["Say -1."])).results
    # The noncentral t with 29 degrees has 80% power at 2.547 standard errors.
    assert results["detectable_gain"] == pytest.approx(0.1 + 2.547 / 30**0.5, rel=0.08)


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({}, [32, 25, 0.002]),
        ({"market": "cournot", "pairs": 5}, [5, 25, 0.002]),
        ({"type_bins": 0, "margin": 0}, [8, 1, 0]),
        ({"game": "dilemma"}, [8, 1, 0.05]),
    ],
)
def test_the_sizes_are_logged_as_numbers(logged, config, sizes):
    config |= {"generations": 1, "episodes": 1, "method": "reflexion", "measure_bins": 2}
    run = simledger.record("skills", config=config, model=lambda request: rules(request))
    for logged_in in run.started.config, logged(run, "evolution.started")[0]:
        assert [logged_in[name] for name in ("pairs", "pair_episodes", "margin")] == sizes


@pytest.mark.parametrize(
    "settings",
    [
        "type_bins=3 pairs=2",
        "type_bins=3 method=reflexion",
        "type_bins=0 pairs=2 candidates=1",
        "game=dilemma pairs=2 candidates=1",
    ],
)
def test_a_served_model_is_told_the_calls_before_the_first(cli, serve, settings):
    def answer(body):
        schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        request = (str(body["seed"]), 0, body["messages"], body["model"], schema, {}, 0)
        return completion(rules(simledger.Request(*request)))

    small = f"generations=1 agents=2 episodes=1 measure_bins=2 {settings}"
    sets = " ".join(f"--set {each}" for each in small.split())
    server = f"--base-url {serve(answer).url}"
    models = "--model actor --model memory=memory --model editor=editor --embedder lexical"
    said = cli(f"run skills --name a {sets} {models} {server}").err
    expected = int(re.search(r"Expect up to (\d+) calls", said)[1])
    run = simledger.load("a")
    assert expected / 3 < len(run.seqs("llm.called")) <= expected
    assert run.seqs("effect.ran")[0] < run.seqs("llm.called")[0]
    assert "Expect" not in cli("replay a").err + cli(f"run skills {sets}").err
