import shlex

import simledger


def test_the_demo_tours_every_scenario_and_its_suggestions_work(cli):
    out = cli("demo --store 'my runs'").out
    rows = simledger.sql("SELECT scenario, model, status FROM runs", store="my runs")
    assert sorted(row["scenario"] for row in rows if row["model"] == "rules") == [
        "economy",
        "latent",
        "signalling",
        "skills",
    ]
    assert [row["model"] for row in rows if row["model"] != "rules"] == ["SmolLM2-360M-Instruct"]
    assert out.count("replays to the same bytes") == len(rows)
    assert "gives the same numbers and verdict" in out
    suggested = [shlex.split(line)[1:] for line in out.rpartition("Try next")[2].splitlines()[1:]]
    offline = [words for words in suggested if words[0] in ("why", "sql")]
    assert len(offline) == 3
    for words in offline:
        assert cli("", *words).out
