"""The auction in activegraph."""

import json
import sqlite3
from decimal import Decimal

from activegraph import Graph, Runtime, behavior, llm_behavior
from activegraph.llm import LLMResponse
from workload import BIDDERS, SYSTEM, stub_llm, user_prompt

DURABILITY = "SQLite WAL, no sync at each commit"

# Scoped view: the default one puts the whole graph into every prompt.
VIEW = {"around": "event.payload.none", "recent_events": 0}


class Provider:
    default_model = "stub"

    def complete(self, *, system, messages, model, **_):
        user = next(x for x in messages[0].content.split('"') if x.startswith("round="))
        reply = stub_llm(
            system[system.index(SYSTEM[:20]) :][: len(SYSTEM)], user
        )  # unwrap the runtime's framing
        return LLMResponse(
            reply, json.loads(reply), 375, 25, Decimal("0.001"), 0.0, model, "end_turn"
        )

    def estimate_cost(self, **_):
        return Decimal("0.001")

    def count_tokens(self, **_):
        return 375


def open_round(graph, rounds, rnd, price):
    lot = graph.add_object("round", {"n": rnd, "of": rounds, "bids": {}})
    for b in BIDDERS:
        graph.emit("bid.wanted", {"lot": lot.id, "bidder": b, "prompt": user_prompt(rnd, b, price)})


@behavior(on=["goal.created"], view=VIEW)
def start(event, graph, ctx):
    open_round(graph, int(event.payload["goal"]), 0, 0)


@llm_behavior(on=["bid.wanted"], description=SYSTEM, view=VIEW)
def bidder(event, graph, ctx, out):
    graph.add_object(
        "bid",
        {"lot": event.payload["lot"], "bidder": event.payload["bidder"], "amount": out["bid"]},
    )


@behavior(on=["object.created"], where={"object.type": "bid"}, view=VIEW)
def settle(event, graph, ctx):
    bid = event.payload["object"]["data"]
    lot = dict(graph.get_object(bid["lot"]).data)
    bids = lot["bids"] | {bid["bidder"]: bid["amount"]}
    graph.patch_object(bid["lot"], {"bids": bids})
    if len(bids) == len(BIDDERS):
        winner = max(BIDDERS, key=bids.get)
        graph.add_object("payment", {"round": lot["n"], "winner": winner, "price": bids[winner]})
        if lot["n"] + 1 < lot["of"]:
            open_round(graph, lot["of"], lot["n"] + 1, bids[winner])


def balances(runtime):
    paid = [o.data for o in runtime.graph.all_objects() if o.type == "payment"]
    return {b: -sum(p["price"] for p in paid if p["winner"] == b) for b in BIDDERS}


def record(path, rounds):
    runtime = Runtime(Graph(), llm_provider=Provider(), persist_to=path)
    runtime.run_goal(str(rounds))
    runtime.graph.store.close()
    return balances(runtime)


def replay(path, rounds):  # strict: re-fires every behavior on recorded replies
    return balances(Runtime.load(path, llm_provider=Provider(), replay_strict=True))


def setup(directory):
    return str(directory / "run.db")


def count_stored(directory):
    conn = sqlite3.connect(directory / "run.db")
    rows = dict(
        conn.execute(
            "select coalesce(json_extract(payload, '$.object.type'), type), count(*) "
            "from events group by 1"
        )
    )
    conn.close()
    return rows["llm.responded"], rows["bid"], rows["payment"]
