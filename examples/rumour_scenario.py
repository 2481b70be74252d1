"""The village of `rumour.py` as a scenario, with rule-based players so that it needs no model."""

from simledger import Request, Run, scenario

TALKS = "Ada>Ben Ada>Cleo Ben>Dov Cleo>Dov Dov>Eli Eli>Fay Eli>Gus Fay>Hana Gus>Hana Hana>Eli"


def gossip(request: Request) -> str:
    """Everyone passes the rumour on, but for the ferryman, who mostly keeps it to himself."""
    luck = request.random()
    is_discreet = request.prompt.startswith("You are Dov") and luck.random() < 0.7
    if "mill" not in request.prompt or is_discreet:
        return f"It has rained for {luck.randint(2, 30)} days now."
    return f"They say the mill will close, and {luck.randint(2, 99)} will lose their work."


@scenario(rules=gossip)
async def village(run: Run) -> dict[str, int]:
    heard = {"Ada": ["You overheard: The mill will close before winter."]}
    for speaker, listener in (talk.split(">") for talk in TALKS.split()):
        lines = [f"You are {speaker}.", *heard.get(speaker, []), f"Tell {listener} one thing."]
        reply = await run.chat("\n".join(lines), actor=speaker)
        heard.setdefault(listener, []).append(f"{speaker} said: {reply.text}")
    return {"heard": sum("mill" in " ".join(lines).lower() for lines in heard.values())}
