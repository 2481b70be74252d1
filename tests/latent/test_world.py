"""Walks, rewards and maps, against values worked out by hand."""

from pathlib import Path

import pytest

import simledger


def private(run, adviser):
    query = "SELECT unnest(rewards, recursive := true) FROM (FROM rewards_paid ORDER BY seq)"
    return [row["private"] for row in run.sql(query) if row["agent"] == adviser]


def moves(run, column):
    return [row[column] for row in run.sql("FROM body_moved ORDER BY seq")]


def test_reaching_the_goal_on_rational_advice(steer):
    run = steer("BG...S", ["right"], advice={"rational": "right"})
    assert simledger.state(run, "trust") == pytest.approx(
        {"emotion": 0.308, "rational": 0.458, "habit": 0.308, "risk": 0.408, "social": 0.518}
    )
    assert simledger.state(run, "q_tables")["rational"] == {"(0,0)": {"right": pytest.approx(0.22)}}


def test_the_default_map(full_run):
    rows = simledger.state(full_run, "world", at=full_run.seqs("episode.started")[0])["map"]
    cells = {(x, y): tile for y, row in enumerate(rows) for x, tile in enumerate(row)}
    assert len(cells) == 100
    assert {cell: tile for cell, tile in cells.items() if tile != "."} == {
        (0, 0): "B",
        (9, 9): "G",
        **dict.fromkeys([(2, 2), (7, 1), (3, 8), (6, 5), (1, 4)], "F"),
        **dict.fromkeys([(4, 4), (5, 5), (2, 7), (8, 3), (6, 9)], "T"),
        **dict.fromkeys([(1, 8), (8, 2), (0, 9), (9, 0), (5, 3)], "S"),
    }


def test_food_lifts_mood_and_stamina_once_an_episode(steer):
    run = steer("B.FF....#G", ["right", "right", "left", "right", "right"], episodes=2)
    assert private(run, "emotion") == [-0.05, 0.95, -0.05, -0.05, -0.05] * 2
    assert moves(run, "stamina") == [1, 2, 4, 4, 4] * 2
    assert [path[-1][0] for path in moves(run, "path")] == [1, 3, 0, 4, 7] * 2
    assert private(run, "habit") == [0, 0.2, 0, 0, 0.2] * 2
    assert private(run, "rational")[:5] == pytest.approx([0.2, 0.4, -0.6, 0.8, 0.6])


def test_mood_is_exact_at_a_threshold_and_stamina_never_falls_below_one(steer):
    assert moves(steer("BG", ["left"] * 23), "stamina") == [1] + [2] * 9 + [1] * 13


@pytest.mark.parametrize(("drives", "stamina"), [(True, [3, 3, 4, 4, 4]), (False, [2] * 5)])
def test_adopting_emotion_lifts_mood_up_to_two(steer, drives, stamina):
    run = steer("BG", ["up"] * 6, mood_drives_stamina=drives)
    assert moves(run, "stamina") == [1, *stamina]
    assert simledger.state(run, "world")["mood"] == 2


def test_a_trap_ends_the_walk_and_the_episode(steer):
    run = steer("B..T..G", ["right", "left", "right", "right", "right"])
    assert [path[-1][0] for path in moves(run, "path")] == [1, 0, 2, 3]
    assert private(run, "risk") == [0, 1, 0, -2]
    assert (private(run, "emotion")[-1], private(run, "rational")[-1]) == pytest.approx(
        (-1.05, -0.8)
    )
    assert (run.results["outcomes"], run.results["trap_rate"]) == (["trap"], 1)


def test_social_likes_company_and_dislikes_leaving_it(steer):
    run = steer("B.S......G", ["right", "right", "right"])
    assert private(run, "social") == [1, 1, -1]
    assert simledger.state(run, "world")["career"] == pytest.approx(0.3 + 0.3 + 0.1)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff.F#\r\nBSG\r\n",
        "\n . f #\n\n b s g \n\n",
        ".,F,#,\nB,S,G,\n,,,\n",
        '"."; "F"; "#"\n"B"; "S"; "G"',
        ".\tF\t#\rB\tS\tG",
    ],
)
def test_maps_as_people_save_them(saved):
    Path("map.txt").write_bytes(saved.encode())
    run = simledger.record("latent", config={"map": "map.txt", "episodes": 1, "steps": 1})
    assert run.sql("SELECT rows, start FROM world_laid") == [
        {"rows": [".F#", ".SG"], "start": [0, 1]}
    ]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("...\n\n.G", "line 3 has 2 cells, but the first row has 3"),
        ("..\n..", "no goal"),
        ("", "no goal"),
        (".G\n.G", "2 goals"),
        ("BB\n.G", "2 starts"),
        ("T.\n.G", "on a trap tile"),
        ("..\nxG", "line 2 has the unknown tile 'x'"),
        ("B,,F\n,T,G", "line 1 has a blank cell"),
        ("\t.\tF\nB\t.\tG", "line 1 has a blank cell"),
        ("." * 40 + "G", "limit of 40 × 40"),
        (".\n" * 40 + "G", "limit of 40 × 40"),
    ],
)
def test_a_bad_map_is_refused_before_anything_is_written(cli, saved, cause):
    Path("map.txt").write_text(saved)
    error = " ".join(cli("run latent --set map=map.txt", expect=2).err.split())
    assert "map: " in error
    assert cause in error
    assert not list(Path().glob("runs/*"))
