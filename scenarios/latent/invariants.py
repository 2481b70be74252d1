"""What `verify` checks in a latent run. `why` applies the same checks to one step."""

from collections.abc import Iterator

from simledger import DecisionMade, QTables, Record, Recording, RewardsPaid
from simledger.scenarios.latent.advisers import ADVISERS, hints_from, rewards_for
from simledger.scenarios.latent.events import (
    Adoption,
    AdviceGiven,
    BodyMoved,
    DirectionChosen,
    StepObserved,
)
from simledger.scenarios.latent.grid import label
from simledger.scenarios.latent.world import World


def adoptions(run: Recording) -> Iterator[str]:
    """The adopted advisers are exactly those who proposed the direction taken."""
    for adoption in run.events(Adoption):
        yield from adoption_faults(run, adoption)


def moves(run: Recording) -> Iterator[str]:
    """Every walk and its rewards follow from the direction taken, the mood and the map."""
    world = World()
    for moved in run.walk(BodyMoved, along=[world]):
        yield from move_faults(run, world, moved)
    world = World()
    for observed in run.walk(StepObserved, along=[world]):
        [paid] = run.causes(observed, RewardsPaid)
        adopted = next((each.data.advisers for each in run.causes(paid, Adoption)), ())
        if observed.data != world.observation(adopted, run.started.config["mood_drives_stamina"]):
            yield f"event {observed.seq}: the controller was told of another step than the one made"


def hints(run: Recording) -> Iterator[str]:
    """Every hint names the best directions in its adviser's Q-table at that moment."""
    world, tables = World(), QTables()
    for proposal in run.walk(AdviceGiven, along=[world, tables]):
        yield from hint_faults(proposal, world, tables)


def adoption_faults(run: Recording, adoption: Record[Adoption]) -> Iterator[str]:
    proposals, taken = run.causes(adoption, AdviceGiven), adoption.data.advice
    if sorted(str(proposal.actor) for proposal in proposals) != sorted(ADVISERS):
        yield f"event {adoption.seq}: it does not cite one proposal of each adviser"
    proposers = {proposal.actor for proposal in proposals if proposal.data.direction == taken}
    if proposers != set(adoption.data.advisers):
        yield f"event {adoption.seq}: it credits others than those who proposed {taken}"
    decisions = [decision.data for decision in run.causes(adoption, DecisionMade)]
    if [decision.verdict for decision in decisions] != [taken]:
        yield f"event {adoption.seq}: {taken} is not the verdict that it cites"
    said = [chosen.data.direction for chosen in run.causes(adoption, DirectionChosen)]
    if said != [decision.computed for decision in decisions]:
        yield f"event {adoption.seq}: its decision is not the controller's choice"


def move_faults(run: Recording, before: World, moved: Record[BodyMoved]) -> Iterator[str]:
    move = moved.data
    adoption = next((record.data for record in run.causes(moved, Adoption)), None)
    if move.direction != (adoption.advice if adoption else None):
        yield f"event {moved.seq}: the body did not go the way that was adopted"
    stamina = before.stamina(run.started.config["mood_drives_stamina"])
    path = before.grid.walk(before.cell, move.direction, stamina)
    if (move.stamina, list(move.path)) != (stamina, path):
        yield f"event {moved.seq}: a stamina of {stamina} takes the body to {label(path[-1])}"
    if paid := next(run.events(RewardsPaid, start=moved.seq), None):
        if paid.data != rewards_for(before, move, adoption.advisers if adoption else ()):
            yield f"event {paid.seq}: these are not the rewards that the move earns"
        if adoption and run.causes(paid, Adoption) != run.causes(moved, Adoption):
            yield f"event {paid.seq}: the rewards do not cite the move's adoption"


def hint_faults(proposal: Record[AdviceGiven], world: World, tables: QTables) -> Iterator[str]:
    best = hints_from(tables, str(proposal.actor), label(world.cell))
    if proposal.data.hints != best:
        yield f"event {proposal.seq}: the Q-table favours {', '.join(best) or 'no direction'}"
