"""What each gate of `skills` achieves with rule-based players, and how often it is fooled.

An edit's true gain is its expected payoff less the incumbent's, over every private type and every
snapshot in its window. With binned types that is a finite sum, which is worked out here without
the scenario's payoff code. An edit is "no better" when its true gain is at most 0.
"""

import argparse
import json
from collections.abc import Iterator
from functools import lru_cache
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import simledger
from simledger import EditAdopted, GateDecided, Recording, Request
from simledger.scenarios.skills import prompts
from simledger.scenarios.skills.editing import spelt_out
from simledger.scenarios.skills.events import SkillEdit
from simledger.scenarios.skills.markets import MARKETS, Market
from simledger.scenarios.skills.rules import rules
from simledger.scenarios.skills.state import Libraries

AGENTS, BINS = 4, 20
ROUNDING = 1e-12
GATES = ("holm", "normal", "margin", "none", "reflexion")
SMALL_SAMPLES = {"pairs": 8, "pair_episodes": 1, "margin": None}  # a language model's defaults

Policy = tuple[float, ...]  # an action for each type


class Judged(NamedTuple):
    true_gain: float
    estimate: float | None
    adopted: bool


@lru_cache(maxsize=1000)
def policy_of(market: Market, library: str) -> Policy:
    """The rule-based actor ignores its notes, so a library alone fixes its policy."""
    actions = []
    for private in market.midpoints(BINS):
        messages = prompts.to_act(market, library, prompts.NEUTRAL_MEMORY, private)
        asked = json.loads(rules(Request("", 0, messages, "actor", None, {}, 0)))["amount"]
        low, high = market.feasible(private)
        actions.append(min(max(asked, low), high))
    return tuple(actions)


def auction_payoff(values: Any, bids: Any, rivals: Any) -> float:
    """A tie is won by the highest of uniform draws. Given ours, t, the rivals are independent."""
    below = (rivals[:, :, None] < bids).mean(axis=1)
    level = (rivals[:, :, None] == bids).mean(axis=1)
    chance = np.zeros(len(bids))
    for t, weight in ((0, 1 / 6), (0.5, 4 / 6), (1, 1 / 6)):  # Simpson's rule: exact for a cubic
        chance += weight * (below + t * level).prod(axis=0)
    return float(((values - bids) * chance).mean())


def cournot_payoff(costs: Any, quantities: Any, rivals: Any) -> float:
    """Four firms make 10 at most, so the price never meets its floor and is linear."""
    price = 10 - quantities - rivals.mean(axis=1).sum()
    return float(((price - costs) * quantities).mean())


def judge(run: Recording) -> Iterator[Judged]:
    """Every well-formed edit of a run."""
    config = run.started.config
    market = MARKETS[config["market"]](AGENTS)
    payoff = {"auction": auction_payoff, "cournot": cournot_payoff}[config["market"]]
    types = np.array(market.midpoints(BINS))
    archive = [
        {agent: policy_of(market, spelt_out(library.skills)) for agent, library in past.items()}
        for past in run.view(Libraries).archive
    ]
    adopted = {record.data.edit for record in run.events(EditAdopted)}
    estimates = {record.data.edit: record.data.gain for record in run.events(GateDecided)}
    for record in run.events(SkillEdit):
        if (edit := record.data).problem:
            continue
        new, old = (np.array(policy_of(market, text)) for text in (edit.after, edit.before))
        gains = []
        for past in archive[: edit.generation][-config["window"] :]:
            rivals = np.array([policy for agent, policy in past.items() if agent != record.actor])
            gains.append(payoff(types, new, rivals) - payoff(types, old, rivals))
        yield Judged(fmean(gains), estimates[edit.edit], edit.edit in adopted)


def measure(config: dict[str, Any], seeds: int) -> list[str]:
    results, edits = [], list[Judged]()
    for seed in range(seeds):
        with TemporaryDirectory() as store:
            run = simledger.record("skills", config=config, seed=seed, store=store)
            results.append(run.results)
            edits += judge(run)
    no_better = [edit for edit in edits if edit.true_gain <= ROUNDING]
    fooled = sum(edit.adopted for edit in no_better)
    adoptions = sum(edit.adopted for edit in edits)
    errors = [edit.estimate - edit.true_gain for edit in edits if edit.estimate is not None]
    measures = ("final_distance", "adoptions_per_generation", "probe_gain", "slope_ratio")
    return [
        *(spread([each[name] for each in results]) for name in measures),
        spread([each["paired_variance_ratio"] for each in results]),
        f"{fooled / len(no_better):.2%} ({fooled} of {len(no_better)})",
        f"{fooled / adoptions:.1%}" if adoptions else "",
        f"{fmean(errors):.1e}" if errors else "",
    ]


def spread(values: list[Any]) -> str:
    return "" if None in values else f"{fmean(values):.4f} ± {stdev(values):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="2 or more")
    parser.add_argument("--gates", nargs="+", choices=GATES, default=GATES)
    parser.add_argument("--small", action="store_true", help="8 pairs of one episode each")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("a standard deviation needs 2 or more --seeds")
    print(f"Mean ± standard deviation over {options.seeds} seeds.")
    print(
        "market | gate | final distance | adoptions a generation | probe gain | slope ratio | "
        "variance ratio | false adoptions | their share of adoptions | estimate less true gain"
    )
    for market in MARKETS:
        for gate in options.gates:
            config = {"market": market, "agents": AGENTS, "type_bins": BINS}
            config |= {"method": gate} if gate == "reflexion" else {"gate": gate}
            config |= SMALL_SAMPLES if options.small else {}
            print(market, gate, *measure(config, options.seeds), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
