"""The auction in langgraph."""

import json
import sqlite3
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from workload import BIDDERS, SYSTEM, stub_llm, user_prompt

DURABILITY = "SQLite WAL, written in the background"

CONFIG = {"configurable": {"thread_id": "run"}}


class State(TypedDict):  # holds the current round only; history lives in the checkpoints
    rounds: int
    round: int
    payment: dict
    balances: dict
    calls: Annotated[dict, lambda old, new: old | new]
    bids: Annotated[dict, lambda old, new: old | new]


def bidder(name):
    def node(state):
        user = user_prompt(state["round"], name, state["payment"]["price"])
        reply = stub_llm(SYSTEM, user)
        call = {"system": SYSTEM, "user": user, "reply": reply}
        return {"calls": {name: call}, "bids": {name: json.loads(reply)["bid"]}}

    return node


def settle(state):
    winner = max(BIDDERS, key=state["bids"].get)
    price = state["bids"][winner]
    balances = state["balances"] | {winner: state["balances"][winner] - price}
    return {
        "round": state["round"] + 1,
        "payment": {"winner": winner, "price": price},
        "balances": balances,
        "calls": dict.fromkeys(BIDDERS),
    }


def setup(directory):
    builder = StateGraph(State).add_node("settle", settle)
    for name in BIDDERS:
        builder.add_node(name, bidder(name)).add_edge(START, name)
    builder.add_edge(BIDDERS, "settle")
    builder.add_conditional_edges("settle", lambda s: BIDDERS if s["round"] < s["rounds"] else END)
    conn = sqlite3.connect(directory / "run.db", check_same_thread=False)
    return builder.compile(checkpointer=SqliteSaver(conn))


def record(graph, rounds):
    start = {
        "rounds": rounds,
        "round": 0,
        "payment": {"price": 0},
        "balances": dict.fromkeys(BIDDERS, 0),
    }
    return graph.invoke(start, CONFIG)["balances"]


def teardown(graph):
    graph.checkpointer.conn.close()


def count_stored(directory):
    conn = sqlite3.connect(directory / "run.db")

    def count(where):
        return conn.execute(f"select count(*) from writes where {where}").fetchone()[0]

    out = (
        count("channel='calls' and length(value)>1500"),
        count("channel='bids'"),
        count("channel='payment' and instr(value, cast('winner' as blob))"),
    )
    conn.close()
    return out
