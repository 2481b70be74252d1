"""The auction in eventsourcing."""

import json
import sqlite3
from uuid import NAMESPACE_URL, uuid5

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event
from workload import BIDDERS, SYSTEM, stub_llm, user_prompt

DURABILITY = "SQLite WAL, 5 commits a round"


class Auction(Aggregate):
    def __init__(self, name):
        self.round, self.price, self.replies, self.balances = 0, 0, {}, dict.fromkeys(BIDDERS, 0)

    @staticmethod
    def create_id(name):
        return uuid5(NAMESPACE_URL, name)

    @event("Called")
    def called(self, bidder, system, user, reply):
        self.replies[bidder] = reply

    @event("Bid")
    def bid(self, rnd, bidder, amount):
        pass

    @event("Paid")
    def pay(self, rnd, winner, price):
        self.balances[winner] -= price
        self.round, self.price, self.replies = rnd + 1, price, {}


def setup(directory):
    return Application(
        env={
            "PERSISTENCE_MODULE": "eventsourcing.sqlite",
            "SQLITE_DBNAME": str(directory / "run.db"),
        }
    )


def record(app, rounds):
    key = Auction.create_id("run")
    auction = app.repository.get(key) if key in app.repository else Auction("run")
    while auction.round < rounds:
        for b in BIDDERS:
            if b not in auction.replies:  # hand-written resume
                user = user_prompt(auction.round, b, auction.price)
                auction.called(b, SYSTEM, user, stub_llm(SYSTEM, user))
                app.save(auction)
        bids = {b: json.loads(auction.replies[b])["bid"] for b in BIDDERS}
        for b in BIDDERS:
            auction.bid(auction.round, b, bids[b])
        winner = max(BIDDERS, key=bids.get)
        auction.pay(auction.round, winner, bids[winner])
        app.save(auction)
    return auction.balances


def teardown(app):
    app.close()


def count_stored(directory):
    conn = sqlite3.connect(directory / "run.db")
    rows = {
        t.split(".")[-1]: n
        for t, n in conn.execute("select topic, count(*) from stored_events group by 1")
    }
    conn.close()
    return rows["Called"], rows["Bid"], rows["Paid"]
