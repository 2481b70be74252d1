"""A user's scenario, as format 1 recorded it. Never change what it logs."""

from pydantic import BaseModel

from simledger import UnusableReply, scenario

TOOLS = [{"type": "function", "function": {"name": "look"}}]


class Offer(BaseModel):
    amount: int


def stamp(text):
    return len(text)


@scenario
async def haggling(run):
    memory, total = "The market opens. " * 40, 0
    for day in range(6):
        try:
            amount = (await run.chat(memory, actor="ada", schema=Offer, attempts=2)).value.amount
        except UnusableReply:
            amount = 0
        if run.decide("sale", f"day-{day}", amount > 2):
            total += amount
        memory += f"On day {day} you offered {amount}. "
    asked = [{"role": "user", "content": "Look."}]
    reply = await run.chat(asked, tools=TOOLS)
    seen = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "fish"}
    last = await run.chat([*asked, reply.message, seen], tools=TOOLS)
    return {"total": total, "stamp": (await run.effect(stamp, last.text)).value}
