"""Does the market find the best of GSM8K's four recorded solvers?

    python benchmarks/economy_gsm8k.py example_model_solutions.jsonl [FIRST-LAST] [CONDITION ...]

An agent's strategy names a solver, and its turn is that solver's recorded solution. A good birth
keeps the parent's solver, and a bad birth draws another. Scores are on held-out questions.
"""

import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

import simledger
from simledger import Request, Run, scenario
from simledger.scenarios.economy import PARTS, Domain, Role, Settings, evolve
from simledger.scenarios.economy.events import ActionTaken, Born
from simledger.tasks import RESTATE

SOLVERS = ("6b_finetuning", "175b_finetuning", "6b_verification", "175b_verification")
CONDITIONS = {
    "defaults": {},
    "no-rewards": {"reward_scale": 0},
    "400-episodes": {"episodes": 400},
    "calibrated": {"preset": "calibrated"},
    "calibrated-400": {"preset": "calibrated", "episodes": 400},
    "calibrated-400-no-rewards": {"preset": "calibrated", "episodes": 400, "reward_scale": 0},
}


class Solvers(Domain):
    name = "solvers"
    roles = (Role("solver", "Solve the task.", SOLVERS, answers=True),)

    def wakes(self, role, episode):
        return True


class Config(Settings):
    def make_domain(self):
        return Solvers(self)


@scenario(**PARTS)
async def solvers(run: Run, config: Config):
    return await evolve(run, config)


def recorded_solvers(path):
    rows = map(json.loads, path.read_text("utf-8").splitlines())
    by_question = {row["question"].strip(): row for row in rows}

    def recorded(request: Request) -> str:
        if request.prompt.endswith(RESTATE):  # a recording cannot say more than it did
            return request.messages[1]["content"]
        solver = re.search(r"Strategy: (\w+)", request.prompt)[1]
        if request.role == "actor":
            question = re.search(r"Task:\n(.*)\n\nTranscript:", request.prompt, re.DOTALL)[1]
            return by_question[question][solver]["solution"]
        if "does badly" in request.prompt:
            solver = request.random().choice([other for other in SOLVERS if other != solver])
        return json.dumps({"strategy": solver, "wake_up": "Always."})

    return recorded


def measure(path, settings, seed, model):
    """A run's results, and how the best solver stands in its team."""
    with tempfile.TemporaryDirectory() as store:
        config = {"tasks": path, "test_size": 329, "ignore_columns": "*", **settings}
        run = simledger.record(solvers, config=config, seed=seed, model=model, store=store)
        agents = simledger.state(run, "team", scenario=solvers)["agents"]
        solver_of = {born.data.agent: born.data.strategy for born in run.events(Born)}
        turns = [turn.actor for turn in run.events(ActionTaken) if "train" in turn.data.episode]
        best_bidder = max(agents, key=lambda agent: agent["bid"] or 0)
        return run.results | {
            "leads": best_bidder["strategy"] == SOLVERS[-1],
            "share": statistics.mean(solver_of[agent] == SOLVERS[-1] for agent in turns),
            "turns": len(turns) / len(set(turns)),
        }


def interval(values):
    from scipy.stats import t

    half = t.ppf(0.975, len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
    return f"{100 * statistics.mean(values):.1f} ± {100 * half:.1f}"


def main(path, seeds="100-139", *conditions):
    first, last = map(int, seeds.split("-"))
    model = recorded_solvers(Path(path))
    print("condition | untrained % | trained % | best solver's % of training turns", end="")
    print(" | it bids highest | top bid | turns of an agent that acted")
    for name in conditions or CONDITIONS:
        runs = [measure(path, CONDITIONS[name], seed, model) for seed in range(first, last + 1)]
        column = {key: [run[key] for run in runs] for key in runs[0]}
        cells = [interval(column[key]) for key in ("untrained_score", "test_score", "share")]
        cells.append(f"{sum(column['leads'])} of {len(runs)}")
        cells += [f"{statistics.mean(column[key]):.2f}" for key in ("top_bid", "turns")]
        print(" | ".join([name, *cells]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
