"""How well the agents coordinate, and how much structure their language has."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import combinations
from operator import ne
from typing import Any

from simledger import Run, Stream, portable
from simledger.scenarios.signalling.config import Settings
from simledger.scenarios.signalling.events import OBJECTS
from simledger.scenarios.signalling.state import SPAN, Lexicon, Memories, Rounds, codes_of, uses_in

Uses = list[tuple[str, str]]  # the target and the message of each round

ROLLING = 15  # rounds in the rolling accuracy

_FEATURES_OF = {name: name.split("_") for name in OBJECTS}
_TOLERANCE = 1e-12  # so that a rounding error cannot break a tie with the observed score


def results(run: Run, settings: Settings) -> dict[str, Any]:
    rounds = [record.data for record in run.view(Rounds).played]
    hits = [each.success for each in rounds]
    uses = uses_in(rounds[-SPAN:])
    codes, memories = codes_of(uses), run.view(Memories)
    stream, count = run.random("permutations"), settings.permutations
    drifts = [change.round for change in run.view(Lexicon).changes if change.previous]
    return {
        "late_accuracy": portable.mean(hits[-SPAN:]),
        "overall_accuracy": portable.mean(hits),
        **_with_permutation_tests(
            "topsim", lambda each: topsim(codes_of(each)), uses, stream, count
        ),
        **_with_permutation_tests("best_mi", best_mi, uses, stream, count),
        "collision": collision(codes),
        "drift": len(drifts),
        "late_drift": sum(number > len(rounds) - SPAN for number in drifts),
        "capacity": settings.vocabulary**settings.length,
        "invalid_rounds": sum(each.invalid is not None for each in rounds),
        "cut_writes": memories.cuts,
        "refused_writes": memories.refusals,
        "block_accuracy": [portable.mean(hits[n : n + SPAN]) for n in range(0, len(hits), SPAN)],
        "rolling_accuracy": rolling_accuracy(hits),
        "lexicon": {name: codes.get(name) for name in OBJECTS},
    }


def rolling_accuracy(hits: Sequence[bool]) -> list[float]:
    """A value for each round from the 15th. A shorter run has one, for its last round."""
    ends = range(min(ROLLING, len(hits)), len(hits) + 1) if hits else ()
    return [portable.mean(hits[max(0, end - ROLLING) : end]) for end in ends]


def topsim(codes: Mapping[str, str]) -> float | None:
    """Spearman's correlation of distances in features and in codes. None if either is constant."""
    pairs = list(combinations(sorted(codes), 2))
    meanings = _centred_ranks([_hamming(_FEATURES_OF[a], _FEATURES_OF[b]) for a, b in pairs])
    forms = _centred_ranks([_hamming(codes[a], codes[b]) for a, b in pairs])
    spread = math.sqrt(portable.dot(meanings, meanings) * portable.dot(forms, forms))
    return portable.dot(meanings, forms) / spread if spread else None


def best_mi(uses: Uses) -> float | None:
    """The most bits that the letter at one position tells about one feature."""
    features = list(zip(*(_FEATURES_OF[target] for target, _ in uses), strict=True))
    positions = list(zip(*(message for _, message in uses), strict=True))
    return max((_mutual_information(a, b) for a in features for b in positions), default=None)


def collision(codes: Mapping[str, str]) -> float | None:
    """The share of objects whose code is another object's too."""
    users = Counter(codes.values())
    return portable.mean(users[code] > 1 for code in codes.values()) if codes else None


def _with_permutation_tests(
    name: str, measure: Callable[[Uses], float | None], uses: Uses, stream: Stream, count: int
) -> dict[str, float | None]:
    """The measure, its mean with messages shuffled, and its p-value with objects swapped."""

    def scores_when(permuted: Callable[[Uses, Stream], Uses]) -> list[float]:
        scores = (measure(permuted(uses, stream)) for _ in range(count))
        return [score for score in scores if score is not None]

    value, baseline, p_value = measure(uses), None, None
    if value is not None and (noise := scores_when(_messages_shuffled)):
        baseline = portable.mean(noise)
    if value is not None and (arbitrary := scores_when(_objects_swapped)):
        reached = sum(score >= value - _TOLERANCE for score in arbitrary)
        p_value = (1 + reached) / (1 + len(arbitrary))
    return {name: value, f"{name}_baseline": baseline, f"{name}_p": p_value}


def _messages_shuffled(uses: Uses, stream: Stream) -> Uses:
    messages = [message for _, message in uses]
    stream.shuffle(messages)
    return [(target, message) for (target, _), message in zip(uses, messages, strict=True)]


def _objects_swapped(uses: Uses, stream: Stream) -> Uses:
    seen = sorted({target for target, _ in uses})
    swapped = dict(zip(seen, stream.sample(seen, len(seen)), strict=True))
    return [(swapped[target], message) for target, message in uses]


def _hamming(left: Sequence[str], right: Sequence[str]) -> int:
    return sum(map(ne, left, right))


def _centred_ranks(values: Sequence[int]) -> list[int]:
    """Average ranks minus their mean, doubled so that they are integers."""
    ordered = sorted(values)
    return [bisect_left(ordered, v) + bisect_right(ordered, v) - len(values) for v in values]


def _mutual_information(left: Sequence[str], right: Sequence[str]) -> float:
    together = [*Counter(zip(left, right, strict=True)).values(), len(left)]
    apart = [*Counter(left).values(), *Counter(right).values()]
    bits = portable.total([*map(_n_log_n, together), *(-_n_log_n(count) for count in apart)])
    return max(0.0, bits / len(left))


@cache
def _n_log_n(count: int) -> float:
    return count * portable.log(count, 2)
