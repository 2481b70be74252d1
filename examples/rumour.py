"""A rumour crosses a river. A plain script: record it with `simledger exec -- python rumour.py`."""

from openai import OpenAI

import simledger

RUMOUR = "The mill will close before winter."
# Who tells whom, in order. Only Dov, the ferryman, meets anyone on the far bank.
MEETINGS = [
    *[("Ada", "Ben"), ("Ada", "Cleo"), ("Ben", "Dov"), ("Cleo", "Dov"), ("Dov", "Eli")],
    *[("Eli", "Fay"), ("Eli", "Gus"), ("Fay", "Hana"), ("Gus", "Hana"), ("Hana", "Eli")],
]

client = OpenAI()
heard = {"Ada": [f"You overheard: {RUMOUR}"]}
for speaker, listener in MEETINGS:
    news = "\n".join(heard.get(speaker, []))
    prompt = f"You are {speaker}.\n{news}\nYou meet {listener}. Say one sentence."
    with simledger.actor(speaker):
        reply = client.chat.completions.create(
            model="small", messages=[{"role": "user", "content": prompt}]
        )
    said = reply.choices[0].message.content
    heard.setdefault(listener, []).append(f"{speaker} said: {said}")
    print(f"{speaker} to {listener}: {said}")
simledger.result(heard=sum("mill" in " ".join(lines).lower() for lines in heard.values()))
