"""Every word that the models read."""

from collections.abc import Sequence

from simledger.scenarios.skills.config import Settings
from simledger.scenarios.skills.markets import Market

Messages = list[dict[str, str]]

NEUTRAL_MEMORY = "(none)"


def memory_of(notes: Sequence[str]) -> str:
    return "\n".join(f"- {note}" for note in notes) or NEUTRAL_MEMORY


def to_act(market: Market, library: str, memory: str, private: float) -> Messages:
    # The part that varies comes last and alone, so the log stores the long part once.
    return _asking(
        _briefing(market, library, memory),
        f"Your {market.type_name} is {private:.6g}. Follow your skills, and give your "
        f'{market.action_name} as JSON: {{"amount": NUMBER}}',
    )


def to_remember(market: Market, episodes: Sequence[str]) -> Messages:
    return _asking(
        market.rules,
        "Your last episodes:\n" + "\n".join(episodes) + "\n\nWrite a note of one or two sentences "
        'to help you next time, as JSON: {"note": TEXT}',
    )


def to_reflect(market: Market, library: str, memory: str) -> Messages:
    return _asking(
        _briefing(market, library, memory),
        'Reflect in two sentences on what your skills get wrong, as JSON: {"note": TEXT}',
    )


def to_edit(
    market: Market,
    settings: Settings,
    library: str,
    memory: str,
    count: int,
    reflection: str | None,
) -> Messages:
    low, high = market.type_range
    least, most = market.action_range
    return _asking(
        _briefing(market, library, memory),
        (f"Your reflection: {reflection}\n\n" if reflection else "")
        + f"Your {market.type_name} runs from {low:g} to {high:g}, and your {market.action_name} "
        f"from {least:g} to {most:g}. Propose {count} different "
        f"{'edit' if count == 1 else 'edits'} of your skills, to earn more. Each has at most "
        f"{settings.max_operations} operations, and leaves at most {settings.max_skills} skills. "
        'Reply as JSON: {"candidates": [{"operations": [{"op": "add" or "edit" or "delete", '
        '"skill": ITS NUMBER, "condition": WHEN, "strategy": WHAT TO DO}]}]}',
    )


def _briefing(market: Market, library: str, memory: str) -> str:
    return (
        f"{market.rules}\n\nYour skills (a later one overrides an earlier one):\n{library}\n\n"
        f"Your notes:\n{memory}"
    )


def _asking(system: str, user: str) -> Messages:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]
