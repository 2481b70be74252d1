"""An exported team, as `simledger state RUN team --out team.json` writes it."""

from typing import Annotated

import msgspec

from simledger.scenarios.economy.events import CORRECTIONS, ENDOWMENTS, HOUSE, REWARDS, WRITE_OFFS

MAX_AGENTS = 1000

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=100)]


class Member(msgspec.Struct, forbid_unknown_fields=True):
    """`parent` and `wealth` are for the reader. A frozen run uses neither."""

    id: Name
    role: Name
    role_prompt: str
    strategy: str
    wake_up: str
    bid: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    parent: str | None = None
    wealth: float = 0.0


class TeamFile(msgspec.Struct, forbid_unknown_fields=True):
    domain: str
    agents: Annotated[list[Member], msgspec.Meta(min_length=1, max_length=MAX_AGENTS)]
    max_steps: Annotated[int, msgspec.Meta(ge=1, le=1000)]
    closing_steps: Annotated[int, msgspec.Meta(ge=0)]
    auction: bool = True
    trained_on: str = ""  # a fingerprint of each training question

    @classmethod
    def read(cls, text: str) -> "TeamFile":
        try:
            team = msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(
                f"population: this is no exported team ({error}). "
                "Write one with `simledger state RUN team --out team.json`"
            ) from None
        taken = {HOUSE, ENDOWMENTS, REWARDS, WRITE_OFFS, CORRECTIONS}
        for agent in team.agents:
            if agent.id in taken:
                raise ValueError(f"population: the id {agent.id!r} is taken. Rename that agent")
            taken.add(agent.id)
        return team
