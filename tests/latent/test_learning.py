"""What is learnt, against folds of the raw log that share no code with the product."""

import base64
import re
from collections import defaultdict

import numpy as np
import pytest
from raw_logs import of_type, read

import simledger

ADVISERS = ["emotion", "rational", "habit", "risk", "social"]
WAYS = ["up", "down", "left", "right"]


def vector(event):
    return np.frombuffer(base64.b64decode(event["data"]["packed"]), "<f4").astype(float)


def unit(values):
    return values / np.linalg.norm(values)


def fold(events):
    trust, trails = np.full(5, 0.4), defaultdict(list)
    q = defaultdict(lambda: dict.fromkeys(WAYS, 0.0))
    proposed = {}
    for event in events:
        data, actor = event["data"], event["actor"]
        if event["type"] == "advice.given":
            proposed[actor] = data["direction"]
        elif event["type"] == "rewards.paid":
            rewards = {reward["agent"]: reward for reward in data["rewards"]}
            adopted = {name: proposed[name] == data["action"] for name in ADVISERS}
            d = np.array([0.1 * rewards[a]["shared"] + 0.05 * adopted[a] for a in ADVISERS])
            d[4] += 0.1 * max(0, rewards["social"]["standing"])
            trust = np.clip(trust + d - d.mean(), 0, 1)
            for name, reward in rewards.items():
                ahead = max(q[name, data["next_state"]].values()) if data["next_state"] else 0
                row, target = (
                    q[name, data["state"]],
                    reward["private"] + reward["shared"] + 0.9 * ahead,
                )
                row[data["action"]] = 0.9 * row[data["action"]] + 0.1 * target
        elif event["type"] == "agent.reflected":
            e, trail = vector(events[data["embedding"]]), trails[actor]
            eta = min(0.8, 0.2 + 0.2 * adopted[actor] + 0.1 * max(0, rewards[actor]["private"]))
            trail.append(unit((1 - eta) * trail[-1] + eta * e if trail else e))
    return dict(zip(ADVISERS, trust, strict=True)), q, trails


@pytest.mark.parametrize("adoption", [0, 9, None])
def test_an_independent_fold_gives_the_same_trust_q_and_z(full_run, adoption):
    at = len(full_run) - 1 if adoption is None else full_run.seqs("advice.adopted")[adoption]
    trust, q, trails = fold(read(full_run.path)[: at + 1])
    assert simledger.state(full_run, "trust", at=at) == pytest.approx(trust)
    tables = simledger.state(full_run, "q_tables", at=at)
    learnt = {(a, s, w): v for a in tables for s in tables[a] for w, v in tables[a][s].items() if v}
    assert learnt == pytest.approx({(*key, w): v for key in q for w, v in q[key].items() if v})
    latents = simledger.state(full_run, "latents", at=at)
    assert latents.keys() == trails.keys()
    for name, trail in trails.items():
        assert latents[name]["z"] == pytest.approx(trail[-1])


def test_the_results_hold_the_data_of_the_figures(full_run):
    *_, trails = fold(read(full_run.path))
    results = full_run.results
    for name, trail in trails.items():
        series = results["latents"][name]
        assert series["cosine"] == pytest.approx(np.array(trail) @ trail[0], abs=1e-6)
        steps = np.linalg.norm(np.diff(trail, axis=0), axis=1)
        assert series["l2"][1:] == pytest.approx(steps, abs=1e-6)
    points = np.concatenate([trails[name] for name in ADVISERS])
    left, lengths, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    for axis in (0, 1):
        found = np.concatenate([results["latents"][name][f"pc{axis + 1}"] for name in ADVISERS])
        expected = left[:, axis] * lengths[axis]
        assert found * np.sign(found @ expected) == pytest.approx(expected, abs=1e-4)
    assert results["pca_variance"] == pytest.approx(lengths[:2] ** 2 / sum(lengths**2), abs=1e-5)
    rows = full_run.sql("SELECT a, count(*) FROM advice_adopted, unnest(advisers) t(a) GROUP BY a")
    assert results["adoptions"] == dict(row.values() for row in rows)


def test_the_controller_saw_the_trust_that_state_gives(cli, full_run):
    adoption = full_run.seqs("advice.adopted")[12]
    [call] = full_run.sql(
        "SELECT prompt FROM calls WHERE role = 'controller' AND seq < ? ORDER BY seq DESC LIMIT 1",
        adoption,
    )
    shown = {name: float(t) for name, t in re.findall(r"(\w+) \(trust (\S+)\)", call["prompt"])}
    state = cli(f"state {full_run.folder} trust --at {adoption} --format json").json
    assert state == pytest.approx(shown, abs=5e-4)
    assert len(set(shown.values())) > 1


def test_prompts_hold_the_hints_and_the_style_words(full_run):
    events, hinted = read(full_run.path), 0
    for advice in of_type(full_run.path, "advice.given")[-60:]:
        style, call = (events[seq] for seq in advice["causes"])
        text = full_run.conversation(call["seq"])[-1]["content"][0]["text"]
        assert all(word in text for word in style["data"]["words"])
        hints = advice["data"]["hints"]
        assert (f"favours: {', '.join(hints)}." in text) == bool(hints)
        hinted += bool(hints)
    assert hinted


def test_the_decoder_follows_reinforce(steer):
    """With z frozen at length 1, a reward moves the logits by equal steps through W and b."""
    run = steer("B.FF.....G", ["right"] * 3, advice={"emotion": "right"}, latent_update="frozen")
    drawn = [e["data"] for e in of_type(run.path, "style.drawn") if e["actor"] == "emotion"]
    words = list(simledger.state(run, "styles")["emotion"])
    first, second, third = (np.array(style["chances"]) for style in drawn)
    assert first == pytest.approx(np.full((7, 3), 1 / 3))
    picked = np.isin(words, drawn[1]["words"]).reshape(7, 3)
    reward = -0.05 + 2 * 0.5 + 0.3 + 0.5
    expected = second * np.exp(2 * 0.05 * reward * (picked - second))
    assert third == pytest.approx(expected / expected.sum(axis=1, keepdims=True))


def test_the_controller_recalls_the_most_similar_episodes(full_run):
    events, maps, steps = read(full_run.path), [], []
    for event in events:
        if event["type"] == "step.remembered":
            data = event["data"]
            parts = (vector(events[data["map"]]), vector(events[data["reflection"]]))
            steps.append(np.concatenate([data["trust"], *parts]))
        elif event["type"] == "episode.ended":
            maps.append(np.mean(steps, axis=0))
            steps = []
    stored = [episode["vector"] for episode in simledger.state(full_run, "memory")]
    assert np.array(stored) == pytest.approx(np.array(maps))
    assert len(stored[0]) == 5 + 2 * 256

    start = vector(of_type(full_run.path, "text.embedded")[0])
    alike = {number: unit(mean[5:261]) @ unit(start) for number, mean in enumerate(maps[:5], 1)}
    recalled = of_type(full_run.path, "episodes.recalled")[-1]["data"]["recalled"]
    assert [past["episode"] for past in recalled] == sorted(alike, key=alike.get, reverse=True)[:3]
    [call] = full_run.sql("FROM calls WHERE prompt LIKE '%Episode 6, step 1.%proposes%'")
    for past in recalled:
        assert f"similarity {alike[past['episode']]:.2f}" in call["prompt"]
        assert past["route"] in call["prompt"]


def control(steer, update):
    run = steer("B......G", ["right", "left", "right"], episodes=2, latent_update=update)
    events = read(run.path)
    reflections = [e for e in events if e["type"] == "agent.reflected"]
    return run, [(e["actor"], events[e["data"]["embedding"]]) for e in reflections]


def test_frozen_keeps_the_first_z(steer):
    run, _ = control(steer, "frozen")
    assert {tuple(each["l2"]) for each in run.results["latents"].values()} == {(None, *[0] * 5)}


def test_reset_sets_z_anew_in_each_episode(steer):
    run, absorbed = control(steer, "reset")
    rows = run.sql("SELECT rate, z FROM latents_history ORDER BY seq")
    assert [number for number, row in enumerate(rows) if row["rate"] == 1] == [
        *range(5),
        *range(15, 20),
    ]
    assert rows[15]["z"] == pytest.approx(unit(vector(absorbed[15][1])))


@pytest.mark.parametrize(("update", "own"), [("ema", True), ("shuffled", False)])
def test_shuffled_gives_each_adviser_the_reflection_of_another(steer, update, own):
    _, absorbed = control(steer, update)
    authors = [embedded["data"]["text"].split()[1] for _, embedded in absorbed]
    assert {name == author for (name, _), author in zip(absorbed, authors, strict=True)} == {own}
    assert sorted(authors[:5]) == sorted(ADVISERS)
