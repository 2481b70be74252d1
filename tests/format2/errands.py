"""A user's scenario, as release 0.2.0 ran it to make `store.tar.gz`. Never change it."""

import json

from simledger import scenario

TOOLS = [{"type": "function", "function": {"name": "add"}}]


class Till:
    def __init__(self):
        self.rate = 2

    def price(self, amount):
        return amount * self.rate


@scenario
async def errands(run):
    till, said = Till(), []
    for errand in ("bread", "fish"):
        messages = [{"role": "user", "content": f"Add 2 and 3 for the {errand}."}]
        reply = await run.chat(messages, tools=TOOLS, seed=1, temperature=1.5)
        [call] = reply.tool_calls
        terms = json.loads(call["function"]["arguments"])["terms"]
        price = await run.effect(till.price, sum(terms), rerun=False)
        result = {"role": "tool", "tool_call_id": call["id"], "content": str(price.value)}
        said.append((await run.chat([*messages, reply.message, result], tools=TOOLS)).value)
    return {"said": said}
