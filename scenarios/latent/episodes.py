"""The loop: advise, choose, move, pay, reflect."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from simledger import (
    AgentReflected,
    LatentsCleared,
    LearningStarted,
    Record,
    RewardsPaid,
    Run,
    Trust,
    UnusableReply,
)
from simledger.scenarios.latent import council, prompts
from simledger.scenarios.latent.advisers import ADVISERS, CONTROLLER, rewards_for
from simledger.scenarios.latent.config import Config
from simledger.scenarios.latent.events import (
    Adoption,
    BodyMoved,
    DecodersSeeded,
    DirectionChosen,
    EpisodeEnded,
    EpisodesRecalled,
    EpisodeStarted,
    StepRemembered,
    StyleDrawn,
    WorldLaid,
)
from simledger.scenarios.latent.grid import DEFAULT_MAP, DIRECTIONS, Direction, read_map
from simledger.scenarios.latent.memory import Memory
from simledger.scenarios.latent.styles import Styles
from simledger.scenarios.latent.world import World


class Reflection(NamedTuple):
    """Two seqs. The embedding is the older one if an equal text came before."""

    reply: int
    embedding: int


def set_up(run: Run, config: Config) -> None:
    grid, start = read_map(config.map.text if config.map else DEFAULT_MAP)
    run.emit(WorldLaid(grid.rows, start))
    frozen = config.latent_update == "frozen"
    run.emit(
        LearningStarted(
            agents=tuple(ADVISERS),
            actions=tuple(DIRECTIONS),
            q_rate=config.q_rate,
            discount=config.discount,
            private_weight=config.private_weight,
            shared_weight=config.shared_weight,
            latent_rate_limits=(0.0, 0.0) if frozen else LearningStarted().latent_rate_limits,
        )
    )
    run.emit(DecodersSeeded(run.random("decoders").getrandbits(48), config.style_rate))


async def play_episode(run: Run, config: Config, episode: int) -> None:
    world, memory = run.view(World), run.view(Memory)
    started = run.emit(EpisodeStarted(episode))
    if config.latent_update == "reset" and episode > 1:
        run.emit(LatentsCleared(), causes=[started])
    seen = await run.embed(prompts.scene(world), causes=[started])
    recalled = run.emit(
        EpisodesRecalled(memory.recall(seen.vector, config.recall)),
        actor=CONTROLLER,
        causes=[started, seen, *(past.ended for past in memory.episodes)],
    )
    steps: list[Record[StepRemembered]] = []
    while len(world.moves) < config.steps and not world.ending:
        steps.append(await _step(run, config, recalled))
    run.emit(
        EpisodeEnded(episode, len(steps), world.route, world.ending or "timeout"), causes=steps
    )


async def _step(
    run: Run, config: Config, recalled: Record[EpisodesRecalled]
) -> Record[StepRemembered]:
    world = run.view(World)
    seen = await run.embed(prompts.scene(world), causes=world.causes.values())
    styles = {adviser: _draw_style(run, adviser) for adviser in ADVISERS}
    proposals = await council.hear_advisers(run, config, styles)
    chosen = await council.hear_controller(run, config, proposals, recalled)
    adoption = council.adopt(run, chosen, proposals)
    paid = _move(run, config, chosen, adoption)

    reflections = []
    for proposal, reward in zip(proposals, paid.data.rewards, strict=True):
        style = styles[reward.agent]
        prompt = prompts.for_reflection(world, proposal, reward, style.data.words)
        causes = [paid.seq, proposal.seq, style.seq]
        reflections.append(_reflect(run, config, reward.agent, prompt, causes))
    prompt = prompts.for_review(world, adoption.data.advisers if adoption else ())
    *thoughts, review = await run.gather(
        *reflections, _reflect(run, config, CONTROLLER, prompt, [paid.seq])
    )
    _absorb(run, config, thoughts, paid)
    trust = tuple(run.view(Trust).scores.values())
    step = StepRemembered(trust, seen.seq, review.embedding if review else None)
    return run.emit(step, actor=CONTROLLER, causes=[paid, seen, *(review or ())])


def _draw_style(run: Run, adviser: str) -> Record[StyleDrawn]:
    styles = run.view(Styles)
    style = styles.draw(adviser, run.random(f"style/{adviser}"))
    return run.emit(style, actor=adviser, causes=styles.causes(adviser))


def _move(
    run: Run, config: Config, chosen: Record[DirectionChosen], adoption: Record[Adoption] | None
) -> Record[RewardsPaid]:
    world = run.view(World)
    direction = cast(Direction, adoption.data.advice) if adoption else None
    stamina = world.stamina(config.mood_drives_stamina)
    path = world.grid.walk(world.cell, direction, stamina)
    move = BodyMoved(world.episode, len(world.moves) + 1, direction, stamina, tuple(path))
    rewards = rewards_for(world, move, adoption.data.advisers if adoption else ())
    decided = (adoption or chosen).seq
    moved = run.emit(move, causes=[decided, *world.causes.values()])
    return run.emit(rewards, causes=[decided, moved])


async def _reflect(
    run: Run, config: Config, role: str, prompt: prompts.Messages, causes: list[int]
) -> Reflection | None:
    try:
        reply = await run.chat(
            prompt, causes=causes, partial=True, **council.speaking_as(role, config)
        )
    except UnusableReply:
        return None
    if not reply.value:  # a tool call, with no words
        return None
    embedding = await run.embed(reply.value, actor=role, causes=[reply])
    return Reflection(reply.seq, embedding.seq)


def _absorb(
    run: Run,
    config: Config,
    thoughts: Sequence[Reflection | None],
    paid: Record[RewardsPaid],
) -> None:
    """Move each z toward its adviser's reflection or, when shuffled, toward another's."""
    by_author = {who: thought for who, thought in zip(ADVISERS, thoughts, strict=True) if thought}
    authors = dict(zip(by_author, by_author, strict=True))
    if config.latent_update == "shuffled":
        ring = run.random("shuffle").sample(list(by_author), len(by_author))
        authors |= zip(ring, ring[1:] + ring[:1], strict=True)
    for adviser, author in authors.items():
        thought = by_author[author]
        run.emit(AgentReflected(adviser, thought.embedding), actor=adviser, causes=[paid, *thought])
