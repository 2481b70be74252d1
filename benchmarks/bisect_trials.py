"""How often `bisect` names the calls that were planted to decide a run of 200 calls.

Every reply is a random number. Each planted call that says an even one adds to the chance that the
run ends well, and each that says an odd one takes as much from it. No other call has any effect.
`ends_well` is the outcome itself, and `score` is that chance with a little noise.
"""

import argparse
import json
import random
from tempfile import TemporaryDirectory

from pydantic import BaseModel

import simledger
from simledger import LlmCalled, Run

# How far each planted reply moves the chance of a good end. It starts at a half.
CASES = {
    "one": ("ends_well", [0.5]),
    "none": ("ends_well", []),
    "two": ("ends_well", [0.25, 0.25]),
    "two_in_a_score": ("score", [0.25, 0.25]),
    "weak": ("ends_well", [0.2]),
}


class Config(BaseModel):
    calls: int = 200
    turns: list[int] = []
    jumps: list[float] = []


@simledger.scenario(rules=lambda request: str(request.random().randrange(1000)))
async def planted(run: Run, config: Config) -> dict[str, float]:
    chance, jumps = 0.5, dict(zip(config.turns, config.jumps, strict=True))
    for turn in range(config.calls):
        reply = await run.chat(f"Turn {turn}.", actor=f"agent {turn % 10}", parse=int)
        chance += jumps.get(turn, 0) * (-1) ** reply.value
    ends_well, noise = run.random("end").random() < chance, run.random("noise").gauss(0, 0.05)
    return {"ends_well": ends_well, "score": chance + noise}


def measure(outcome: str, jumps: list[float], seeds: range, calls: int = 200) -> dict[str, float]:
    named = all_named = false = 0
    spent = []
    for seed in seeds:
        turns = random.Random(seed).sample(range(calls), len(jumps))
        config = {"calls": calls, "turns": turns, "jumps": jumps}
        with TemporaryDirectory() as store:
            run = simledger.record(planted, config=config, seed=seed, store=store)
            truth = {run.seqs(LlmCalled.tag)[turn] for turn in turns}
            result = simledger.bisect(run, outcome, workers=1)
        found = {each.seq for each in result.found}
        named += len(found & truth)
        all_named += bool(truth) and truth <= found
        false += bool(found - truth)
        spent.append(result.continuations)
    counts = {"planted": len(seeds) * len(jumps), "named": named, "all_named": all_named}
    cost = {"mean_continuations": sum(spent) / len(spent), "most_continuations": max(spent)}
    return {"trials": len(seeds), **counts, "trials_with_a_false_one": false, **cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--trials", type=int, default=20)
    given = parser.parse_args()
    for case in given.cases:
        figures = measure(*CASES[case], range(2000, 2000 + given.trials))
        print(json.dumps({"case": case} | figures), flush=True)


if __name__ == "__main__":
    main()
