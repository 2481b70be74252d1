"""The talk before a move: five proposals, and the controller's choice among them."""

from collections.abc import Sequence
from typing import Any

from simledger import BadInput, QTables, Record, Result, Run, Trust, UnusableReply
from simledger.scenarios.latent import prompts
from simledger.scenarios.latent.advisers import ADVISERS, CONTROLLER
from simledger.scenarios.latent.config import Config
from simledger.scenarios.latent.events import (
    Adoption,
    AdviceGiven,
    DirectionChosen,
    EpisodesRecalled,
    StyleDrawn,
)
from simledger.scenarios.latent.grid import DIRECTIONS, Direction, label
from simledger.scenarios.latent.picture import draw_map
from simledger.scenarios.latent.world import World

Proposals = Sequence[Record[AdviceGiven]]


def speaking_as(role: str, config: Config) -> dict[str, Any]:
    """The options of a chat call."""
    return {"actor": role, "role": role, "max_tokens": config.max_tokens}


def hints_from(tables: QTables, adviser: str, state: str) -> tuple[Direction, ...]:
    """The best directions by Q, or none while the table cannot tell them apart."""
    values = tables.values(adviser, state)
    best = tuple(way for way in DIRECTIONS if values[way] == max(values.values()))
    return best if len(best) < len(DIRECTIONS) else ()


async def hear_advisers(
    run: Run, config: Config, styles: dict[str, Record[StyleDrawn]]
) -> Proposals:
    world = run.view(World)
    seen, stamina = list(world.causes.values()), world.stamina(config.mood_drives_stamina)
    picture: Result[str] | None = None
    if config.map_view == "image":
        # Kept, since another Pillow would draw other bytes and so change every prompt.
        picture = await run.effect(
            draw_map, world.grid.rows, world.cell, causes=seen, share=True, rerun=False
        )
        seen.append(picture.seq)

    async def hear(adviser: str) -> Record[AdviceGiven]:
        style, hints = styles[adviser], hints_from(run.view(QTables), adviser, label(world.cell))
        image = picture.value if picture else None
        prompt = prompts.for_advice(adviser, world, stamina, hints, style.data.words, image)
        try:
            reply = await run.chat(
                prompt,
                schema=prompts.Advice,
                causes=[*seen, style],
                **speaking_as(adviser, config),
            )
        except UnusableReply as unusable:
            # Later, a rejection concerns that one request. At once, it concerns the whole run.
            if unusable.outcome == "rejected" and world.episode == 1 and not world.moves:
                raise _refusal(adviser, unusable, config) from None
            return run.emit(AdviceGiven(hints, None, ""), actor=adviser, causes=[unusable, style])
        advice = AdviceGiven(hints, reply.value.direction, reply.value.argument)
        return run.emit(advice, actor=adviser, causes=[reply, style])

    return await run.gather(*map(hear, ADVISERS))


def _refusal(adviser: str, unusable: UnusableReply, config: Config) -> BadInput:
    said = f"The {adviser} adviser's model rejected its first request: {unusable.text}\n"
    if config.map_view == "text":
        return BadInput(f"{said}Choose another model with --model, or a smaller `map`.")
    return BadInput(
        f"{said}That request shows the map as an image. If the model takes no images, "
        "run again with --set map_view=text."
    )


async def hear_controller(
    run: Run, config: Config, proposals: Proposals, recalled: Record[EpisodesRecalled]
) -> Record[DirectionChosen]:
    world = run.view(World)
    prompt = prompts.for_choice(world, proposals, run.view(Trust).scores, recalled.data.recalled)
    used = [*(proposal.seq for proposal in proposals), recalled.seq, *world.causes.values()]
    try:
        reply = await run.chat(
            prompt, schema=prompts.Choice, causes=used, **speaking_as(CONTROLLER, config)
        )
    except UnusableReply as unusable:
        return run.emit(DirectionChosen(None, "", None), actor=CONTROLLER, causes=[unusable, *used])
    choice = reply.value
    followed = None if choice.followed == "nobody" else choice.followed
    chosen = DirectionChosen(choice.direction, choice.reason, followed)
    return run.emit(chosen, actor=CONTROLLER, causes=[reply, *used])


def adopt(
    run: Run, chosen: Record[DirectionChosen], proposals: Proposals
) -> Record[Adoption] | None:
    """Settle the direction, which a fork may reverse, and credit whoever proposed it."""
    if (direction := chosen.data.direction) is None:
        return None
    world = run.view(World)
    step = len(world.moves) + 1
    verdict = run.decide(
        "direction",
        f"episode {world.episode}, step {step}",
        direction,
        otherwise=_runner_up(direction, proposals, run.view(Trust), world),
        actor=CONTROLLER,
        causes=[chosen.seq, *(proposal.seq for proposal in proposals), *world.causes.values()],
    )
    advisers = tuple(str(each.actor) for each in proposals if each.data.direction == verdict.value)
    adoption = Adoption(verdict.value, advisers, world.episode, step)
    return run.emit(adoption, actor=CONTROLLER, causes=[verdict, chosen, *proposals])


def _runner_up(chosen: Direction, proposals: Proposals, trust: Trust, world: World) -> Direction:
    """The advice of the most trusted dissenter. With no dissent, the first other open way."""
    by_trust = sorted(proposals, key=lambda proposal: -trust[str(proposal.actor)])
    advised = [proposal.data.direction for proposal in by_trust]
    open_first = sorted(DIRECTIONS, key=lambda way: -len(world.grid.walk(world.cell, way, 1)))
    return next(way for way in (*advised, *open_first) if way is not None and way != chosen)
