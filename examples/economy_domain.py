"""A domain of one's own: a team that unscrambles words, with a dictionary as its tool.

simledger run economy_domain.py --model MODEL --budget 1
"""

import json
import re

from simledger import Request, Run, scenario
from simledger.scenarios.economy import PARTS, Action, Domain, Role, Settings, Task, evolve

WORDS = ["auction", "bargain", "credit", "ledger", "market", "profit", "rental", "wealth"]


class Anagrams(Domain):
    name = "anagrams"
    roles = (
        Role("finder", "Reply with the first letter to look up in the dictionary."),
        Role("speller", "End with a line 'Final answer: ' and the word.", answers=True),
    )

    def generate(self, stream):
        scrambled = {word: "".join(stream.sample(word, len(word))) for word in WORDS}
        return [Task(word, f"Unscramble {letters}.", word) for word, letters in scrambled.items()]

    def wakes(self, role, episode):
        return role == ("speller" if episode.turns else "finder")

    async def act(self, agent, episode):
        if agent.role != "finder":
            return await super().act(agent, episode)
        said = await episode.ask(agent)
        found = [word for word in WORDS if word[0] == said.value[:1].lower()]
        return Action(f"Found: {' '.join(found) or 'nothing'}", causes=[said.seq])


class Config(Settings):
    def make_domain(self):
        return Anagrams(self)


def guess(request: Request) -> str:
    """Stands in for a model: it looks up a random letter, and answers with what is found."""
    if request.role == "editor":
        return json.dumps({"strategy": "Guess.", "wake_up": "When it is your turn."})
    if found := re.search(r"Found: (\w+)", request.prompt):
        return f"Final answer: {found[1]}"
    return request.random().choice(re.findall(r"Unscramble (\w+)", request.prompt)[0])


@scenario(**PARTS | {"rules": guess})
async def anagrams(run: Run, config: Config):
    return await evolve(run, config)
