"""The auction in dbos."""

import json
import sqlite3

from dbos import DBOS, SetWorkflowID
from workload import BIDDERS, SYSTEM, stub_llm, user_prompt

DURABILITY = "SQLite rollback journal, full sync"


@DBOS.step()
def call_llm(system, user):  # step inputs are not stored, so return the prompt too
    return {"system": system, "user": user, "reply": stub_llm(system, user)}


@DBOS.step()
def bid(rnd, bidder, amount):
    return {"round": rnd, "bidder": bidder, "amount": amount}


@DBOS.step()
def pay(rnd, winner, price):
    return {"round": rnd, "winner": winner, "price": price}


@DBOS.workflow()
def auction(rounds):
    balances, price = dict.fromkeys(BIDDERS, 0), 0
    for rnd in range(rounds):
        calls = {b: call_llm(SYSTEM, user_prompt(rnd, b, price)) for b in BIDDERS}
        bids = {b: bid(rnd, b, json.loads(calls[b]["reply"])["bid"])["amount"] for b in BIDDERS}
        winner = max(BIDDERS, key=bids.get)
        price = pay(rnd, winner, bids[winner])["price"]
        balances[winner] -= price
    return balances


def setup(directory):
    DBOS(
        config={
            "name": "auction",
            "system_database_url": f"sqlite:///{directory}/run.db",
            "enable_otlp": False,
        }
    )
    DBOS.launch()


def record(_, rounds):
    with SetWorkflowID("run"):
        return auction(rounds)


def replay(_, rounds):  # a fork past the last step re-runs the workflow on recorded outputs
    return DBOS.fork_workflow("run", 9 * rounds + 1).get_result(polling_interval_sec=0.02)


def teardown(_):
    DBOS.destroy()


def count_stored(directory):
    conn = sqlite3.connect(directory / "run.db")
    rows = dict(conn.execute("select function_name, count(*) from operation_outputs group by 1"))
    conn.close()
    return rows["call_llm"], rows["bid"], rows["pay"]
