"""The commons example, through the commands."""

import shutil
from pathlib import Path

import pytest
from conftest import ROOT


@pytest.fixture(autouse=True)
def example(empty_folder):
    for name in ("commons.py", "commons.toml"):
        shutil.copy(ROOT / "examples" / name, name)


def rows(cli, query):
    return cli("sql --format json", query).json


def test_a_run_replays_and_nobody_takes_more_than_the_charter_allows(cli):
    cli("run commons.py --name lake")
    cli("replay lake")
    cli("verify lake")
    catches = rows(cli, "SELECT amount FROM money_transferred ORDER BY seq")
    seasons = rows(cli, "FROM lake_history ORDER BY seq")
    assert (len(seasons), len(catches)) == (30, 120)
    stock = 1000
    for number, season in enumerate(seasons):
        taken = [catch["amount"] for catch in catches[4 * number : 4 * number + 4]]
        assert max(taken) <= season["quota"]
        assert stock - sum(taken) >= min(stock, season["reserve"])
        stock = season["stock"]
    total = sum(catch["amount"] for catch in catches)
    assert rows(cli, "SELECT results.catch::INT AS catch FROM runs") == [{"catch": total}]


def test_an_amendment_is_explained_reversed_and_drawn(cli):
    cli("run commons.py --name lake --set seasons=3")
    [adopted] = rows(cli, "SELECT edit FROM edit_adopted")
    assert "was adopted" in cli(f"why lake {adopted['edit']} --what-if").out
    assert cli("state lake lake --format json").json["charter"]["quota"] != 40
    unamended = cli("state lake-what-if-1 lake --format json").json["charter"]
    assert unamended == {"quota": 40, "reserve": 0}
    cli("figures lake --out figures")
    assert "reserve" in Path("figures/stock.svg").read_text()


def test_a_model_that_only_chats_catches_nothing_and_amends_nothing(cli, serve):
    server = serve(lambda request: "Lovely weather!")
    cli(f"run commons.py --name lake --set seasons=1 --model m --base-url {server.url}")
    cli("verify lake")
    lake = cli("state lake lake --format json").json
    assert lake == {"stock": 1000, "charter": {"quota": 40, "reserve": 0}}
    assert "no usable draft" in cli("why lake ada-1").out


def test_the_study_finds_that_a_short_horizon_empties_the_lake(cli):
    cli("sweep commons.toml --seeds 1 --workers 1")
    query = (
        "SELECT factors ->> 'horizon' AS horizon, value FROM study_measures WHERE measure = 'stock'"
    )
    stock = {row["horizon"]: row["value"] for row in rows(cli, query)}
    assert stock["2"] < 50 < 300 < stock["20"]
