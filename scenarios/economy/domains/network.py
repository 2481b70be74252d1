"""CloudCast's network: its prices, its broadcasts, and what a plan for them costs."""

import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise, permutations
from typing import Annotated, Any

import msgspec

from simledger import Stream
from simledger.tasks import read_table

MAX_REGIONS, MAX_DESTINATIONS = 200, 10
_PRICE_COLUMNS = {
    "source": ["src", "source", "src_region", "from"],
    "destination": ["dest", "destination", "dst", "dst_region", "to"],
    "cost": ["cost", "price"],
}
_NANO = 10**9

Prices = dict[str, dict[str, float]]  # dollars per gigabyte, from one region to another


class Broadcast(msgspec.Struct):
    source_node: str
    dest_nodes: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_DESTINATIONS)]
    data_vol: Annotated[float, msgspec.Meta(gt=0, le=1e9)]
    num_partitions: Annotated[int, msgspec.Meta(ge=1, le=1000)]


class BrokenPlan(Exception):
    pass


def read_prices(text: str) -> Prices:
    prices: Prices = {}
    for row in read_table(text, _PRICE_COLUMNS):
        source, destination, cost = map(row.filled, _PRICE_COLUMNS)
        if not re.fullmatch(r"\d{1,4}(\.\d*)?([eE]-\d\d?)?|\.\d+", cost):
            raise ValueError(f"{row.place}: the cost is {cost!r:.40}. Write it like 0.09")
        if destination in prices.setdefault(source, {}):
            raise ValueError(f"{row.place}: {source!r} to {destination!r} is priced twice")
        prices[source][destination] = round(float(cost), 9)
        prices.setdefault(destination, {})
    if len(prices) > MAX_REGIONS:
        raise ValueError(f"there are {len(prices)} regions, and the limit is {MAX_REGIONS}")
    # Shortest paths tie, so the order of the file's rows must not reach a program.
    return {region: dict(sorted(prices[region].items())) for region in sorted(prices)}


def read_broadcast(text: str, number: int, prices: Prices) -> Broadcast:
    try:
        broadcast = msgspec.json.decode(text, type=Broadcast)
    except msgspec.DecodeError as error:
        raise ValueError(f"broadcast {number} cannot be read: {error}") from None
    reached = [broadcast.source_node]
    for region in reached:
        reached += [each for each in prices.get(region, ()) if each not in reached]
    if missing := [each for each in broadcast.dest_nodes if each not in reached[1:]]:
        raise ValueError(f"broadcast {number} has no priced route to {missing[0]!r:.60}")
    return broadcast


def generate(stream: Stream) -> tuple[Prices, list[Broadcast]]:
    """Three clouds of five regions. Each region has its own rates, higher for leaving its cloud."""
    regions = [f"{cloud}:{n}" for cloud in ("ash", "elm", "oak") for n in range(1, 6)]
    cents = {region: (stream.randint(1, 8), stream.randint(8, 16)) for region in regions}
    prices: Prices = {region: {} for region in regions}
    for source, destination in permutations(regions, 2):
        prices[source][destination] = cents[source][source[:3] != destination[:3]] / 100
    picks = (stream.sample(regions, 6) for _ in range(3))
    return prices, [Broadcast(source, others, 300, 10) for source, *others in picks]


def cost_of(plan: Any, broadcast: Broadcast, prices: Prices) -> Fraction:
    """A partition pays once for each edge that it crosses. Prices come only from `prices`."""
    if not isinstance(plan, dict):
        raise BrokenPlan("the plan is no dict of destinations")
    crossings = set()
    for destination in broadcast.dest_nodes:
        paths = plan.get(destination)
        if not isinstance(paths, list | tuple) or len(paths) != broadcast.num_partitions:
            raise BrokenPlan(f"{destination} needs a list with one path for each partition")
        for partition, path in enumerate(paths):
            _check_path(path, broadcast.source_node, destination, prices)
            crossings |= {(partition, *edge) for edge in pairwise(path)}
    price = sum(round(prices[start][end] * _NANO) for _, start, end in crossings)
    return _dollars(price, broadcast) / broadcast.num_partitions


def least_cost(broadcast: Broadcast, prices: Prices) -> Fraction:
    """The exact optimum, a directed Steiner tree, by Dreyfus and Wagner's subset method."""
    import numpy as np

    regions, no_edge = list(prices), 2**60
    distance = np.array(
        [
            [
                0 if a == b else round(prices[a][b] * _NANO) if b in prices[a] else no_edge
                for b in regions
            ]
            for a in regions
        ],
        dtype=np.int64,
    )
    for via in range(len(regions)):
        distance = np.minimum(distance, distance[:, via, None] + distance[via])
    ends = [regions.index(region) for region in broadcast.dest_nodes]
    trees = {1 << n: distance[:, end] for n, end in enumerate(ends)}  # by subset, from each root
    for subset in range(1, 1 << len(ends)):
        if subset not in trees:
            parts = (part for part in range(1, subset) if part & subset == part)
            forked = np.min([trees[part] + trees[subset ^ part] for part in parts], axis=0)
            trees[subset] = np.min(distance + forked, axis=1).clip(max=no_edge)
    whole = trees[(1 << len(ends)) - 1]
    return _dollars(int(whole[regions.index(broadcast.source_node)]), broadcast)


def _dollars(nanodollars_per_gigabyte: int, broadcast: Broadcast) -> Fraction:
    return Fraction(nanodollars_per_gigabyte, _NANO) * Fraction(str(broadcast.data_vol))


def _check_path(path: Any, source: str, destination: str, prices: Prices) -> None:
    is_list = isinstance(path, list | tuple) and 2 <= len(path) <= len(prices)
    if not is_list or not _are_regions(path) or (path[0], path[-1]) != (source, destination):
        raise BrokenPlan(f"a path to {destination} is no list of regions from {source} to there")
    for start, end in pairwise(path):
        if end not in prices.get(start, ()):
            raise BrokenPlan(f"there is no edge from {start:.60} to {end:.60}")


def _are_regions(path: Sequence[Any]) -> bool:
    return all(isinstance(region, str) for region in path)
