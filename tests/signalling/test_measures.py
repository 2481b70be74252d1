import math
import re
from collections import Counter
from itertools import combinations, product

import pytest
import raw_logs
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy, spearmanr

import simledger
from simledger.scenarios.signalling.events import OBJECTS
from simledger.scenarios.signalling.measures import best_mi, collision, topsim

COMPOSITIONAL = "AAA AAB ABA ABB BAA BAB BBA BBB"
ARBITRARY = "AA BC CB AC CA AB BB BA"


def lexicon(codes):
    return dict(zip(OBJECTS, codes.split(), strict=True))


def speaking(codes):
    def change(request, reply):
        target = re.search(r"The target is (\w+)", request.prompt)
        return target and {"tokens": list(lexicon(codes)[target[1]])}

    return change


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (COMPOSITIONAL, (1, 1, 0)),
        ("AAA AAA ABA ABB BAA BAB BBA BBB", (0.770414, 1, 0.25)),
        (ARBITRARY, (-0.308607, 0.311278, 0)),
    ],
)
def test_known_languages(codes, expected):
    codes = lexicon(codes)
    measured = topsim(codes), best_mi(list(codes.items()) * 5), collision(codes)
    assert measured == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("codes", ["A A A A A A A A", "A B C D E F G H"])
def test_topsim_is_undefined_when_all_distances_are_equal(codes):
    assert topsim(lexicon(codes)) is None


messages = st.text("ABC", min_size=3, max_size=3)


@given(st.dictionaries(st.sampled_from(OBJECTS), messages))
def test_topsim_agrees_with_scipy(codes):
    def distance(a, b):
        return sum(x != y for x, y in zip(a, b, strict=True))

    meanings = [distance(a.split("_"), b.split("_")) for a, b in combinations(codes, 2)]
    forms = [distance(a, b) for a, b in combinations(codes.values(), 2)]
    if len(set(meanings)) < 2 or len(set(forms)) < 2:
        assert topsim(codes) is None
    else:
        assert topsim(codes) == pytest.approx(spearmanr(meanings, forms).statistic)


@given(st.lists(st.tuples(st.sampled_from(OBJECTS), messages), min_size=1, max_size=50))
def test_best_mi_agrees_with_entropies(uses):
    def bits(values):
        return entropy(list(Counter(values).values()), base=2)

    def information(feature, position):
        pairs = [(target.split("_")[feature], message[position]) for target, message in uses]
        return sum(map(bits, zip(*pairs, strict=True))) - bits(pairs)

    expected = max(information(*each) for each in product(range(3), repeat=2))
    assert best_mi(uses) == pytest.approx(expected, abs=1e-9)


def test_permutations_tell_structure_from_an_arbitrary_code(play):
    settings = {"memory": "memory_only", "rounds": 50, "permutations": 200}
    structured = play(speaking(COMPOSITIONAL), **settings).results
    arbitrary = play(speaking(ARBITRARY), length=2, **settings).results
    assert structured["topsim"] == 1
    assert structured["topsim_p"] < 0.02
    assert min(arbitrary["topsim_p"], arbitrary["best_mi_p"]) > 0.5
    assert abs(structured["topsim_baseline"]) < 0.05
    # Noise shows chi-squared / (2 n ln 2) bits in a 2 by 2 table; the best of 9 has about 3.7.
    assert structured["best_mi_baseline"] == pytest.approx(3.7 / (100 * math.log(2)), rel=0.25)


def test_results_and_the_lexicons_history_match_a_plain_reading_of_the_log(play):
    run = play(memory="memory_only", window=4, length=2, rounds=120)
    rounds = [event["data"] for event in raw_logs.of_type(run.path, "round.played")]
    codes, history = {}, []
    for number, name in product(range(1, 121), sorted(OBJECTS)):
        sent = [r["message"] for r in rounds[:number][-50:] if r["target"] == name]
        if sent and (code := max(reversed(sent), key=sent.count)) != codes.get(name):
            history.append((number, name, code, codes.get(name)))
            codes[name] = code
    rows = simledger.sql("SELECT round, object, code, previous FROM lexicon_history ORDER BY 1, 2")
    assert [tuple(row.values()) for row in rows] == history
    drifts = [number for number, _, _, previous in history if previous]
    hits, results = [r["success"] for r in rounds], run.results
    assert results["lexicon"] == codes == simledger.state(run, "lexicon")
    assert results["drift"] == len(drifts) > results["late_drift"] == sum(n > 70 for n in drifts)
    assert results["late_accuracy"] == sum(hits[70:]) / 50
    blocks = [sum(hits[:50]) / 50, sum(hits[50:100]) / 50, sum(hits[100:]) / 20]
    assert results["block_accuracy"] == blocks
    assert results["rolling_accuracy"] == [sum(hits[n : n + 15]) / 15 for n in range(106)]
    assert results["best_mi"] == best_mi([(r["target"], r["message"]) for r in rounds[70:]])
    assert (results["topsim"], results["collision"]) == (topsim(codes), collision(codes))
