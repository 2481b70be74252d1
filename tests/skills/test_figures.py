import pytest
import vl_convert

from simledger.scenarios.skills import skills


def rows_of(run, name):
    chart = skills.figures[name](run)
    return (chart.layer[0].data if name == "policies" else chart.data)["values"]


def test_the_figures_draw_what_the_log_holds(evolve, logged):
    run = evolve(market="cournot", gate="normal", generations=3)
    measured, gates = logged(run, "policy.measured"), logged(run, "gate.decided")
    assert [r["distance"] for r in rows_of(run, "distance")] == [m["distance"] for m in measured]
    assert [row["action"] for row in rows_of(run, "policies")] == [
        action for policy in measured[-4:] for action in policy["actions"]
    ]
    trials = rows_of(run, "gates")
    assert [(t["gain"], t["high"], t["threshold"], t["outcome"] == "adopted") for t in trials] == [
        (g["gain"], g["gain"] + g["standard_error"], g["threshold"], g["rank"] == 1) for g in gates
    ]
    adopted = [each["edit"].rpartition("-")[0] for each in logged(run, "edit.adopted")]
    assert [f"{r['agent']}-{r['generation']}" for r in rows_of(run, "adoptions")] == adopted != []


def test_the_payoffs_are_those_measured_or_else_those_played(evolve, logged):
    market, game = evolve(), evolve(game="dilemma", generations=1, episodes=1, pair_episodes=1)
    played = [payoff for each in logged(market, "episode.played") for payoff in each["payoffs"]]
    assert [row["payoff"] for row in rows_of(market, "payoffs")] == played
    measured = [each["payoff"] for each in logged(game, "payoff.measured")]
    assert [row["payoff"] for row in rows_of(game, "payoffs")] == measured != []
    assert "no equilibrium" in skills.figures["distance"](game).to_json()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"method": "reflexion"}, "No edit was evaluated"),
        ({"margin": 9}, "Gain over incumbent"),
        ({"gate": "none"}, "Gain over incumbent"),
    ],
)
def test_the_figures_render_with_no_trial_adoption_or_threshold(evolve, config, words):
    run = evolve(generations=1, **config)
    charts = (figure(run).to_json(validate=False) for figure in skills.figures.values())
    drawn = "".join(map(vl_convert.vegalite_to_svg, charts))
    for title in words, "Distance from equilibrium", "Private value", "Edits adopted":
        assert title in drawn
    assert "NaN" not in drawn
