"""A rumour crosses a river. A plain script: record it with `simledger exec -- python rumour.py`."""

from openai import OpenAI

RUMOUR = "The mill will close before winter."
# Who tells whom, in order. Only Dov, the ferryman, meets anyone on the far bank.
MEETINGS = [
    *[("Ada", "Ben"), ("Ada", "Cleo"), ("Ben", "Dov"), ("Cleo", "Dov"), ("Dov", "Eli")],
    *[("Eli", "Fay"), ("Eli", "Gus"), ("Fay", "Hana"), ("Gus", "Hana"), ("Hana", "Eli")],
]

client = OpenAI()


class Villager:
    def __init__(self, name: str) -> None:
        self.name = name
        self.heard: list[str] = []

    def tell(self, other: "Villager") -> None:
        news = "\n".join(self.heard)
        prompt = f"You are {self.name}.\n{news}\nYou meet {other.name}. Say one sentence."
        reply = client.chat.completions.create(
            model="small", messages=[{"role": "user", "content": prompt}]
        )
        said = reply.choices[0].message.content
        other.heard.append(f"{self.name} said: {said}")
        print(f"{self.name} to {other.name}: {said}")


village = {name: Villager(name) for pair in MEETINGS for name in pair}
village["Ada"].heard.append(f"You overheard: {RUMOUR}")
for speaker, listener in MEETINGS:
    village[speaker].tell(village[listener])
print(sum("mill" in " ".join(each.heard).lower() for each in village.values()), "have heard.")
