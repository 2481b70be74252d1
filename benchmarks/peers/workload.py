"""The auction that every tool runs. A round is 4 calls, 4 bids and a payment."""

import json
from hashlib import shake_128

BIDDERS = ["b0", "b1", "b2", "b3"]
SYSTEM = ("You bid in a repeated sealed-bid auction. The highest bid wins and pays. " * 17)[:1200]

model_calls = 0


def user_prompt(number, bidder, last_price):
    lot = shake_128(f"{number}/{bidder}".encode()).hexdigest(130)
    return f"round={number} bidder={bidder} last_price={last_price} lot={lot}"


def stub_llm(system, user):
    global model_calls
    model_calls += 1
    noise = shake_128((system + user).encode()).hexdigest(40)
    return json.dumps({"bid": int(noise[:4], 16) % 1000 + 1, "why": noise})


def expected_balances(rounds):
    """The same auction with no framework, which every result must equal."""
    balances, price = dict.fromkeys(BIDDERS, 0), 0
    for number in range(rounds):
        replies = {name: stub_llm(SYSTEM, user_prompt(number, name, price)) for name in BIDDERS}
        bids = {name: json.loads(reply)["bid"] for name, reply in replies.items()}
        winner = max(BIDDERS, key=bids.get)
        price = bids[winner]
        balances[winner] -= price
    return balances
