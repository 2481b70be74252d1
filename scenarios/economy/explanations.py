"""`why RUN AGENT`: its birth, its account, the episodes in which it acted, and its fate."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from simledger import (
    Explanation,
    LlmCalled,
    MoneyTransferred,
    Record,
    Recording,
    Section,
    Wealth,
    text_diff,
)
from simledger.scenarios.economy.events import (
    AgentsWoken,
    AuctionWon,
    Born,
    Died,
    EpisodeStarted,
    Terms,
)
from simledger.scenarios.economy.state import Episodes, Team

_MAX_CHAINS = 12
_PHASES = {"calibration": "calibration", "train": "training", "test": "tests"}
_ITEMS = {
    ("bid", True): "bids received",
    ("bid", False): "bids paid",
    ("reward", True): "rewards",
    ("reward", False): "penalties",
    ("path reward", True): "path rewards",
    ("path reward", False): "path penalties",
}
_BIRTH_REASONS = {
    "replacement": "to replace a bankrupt agent",
    "periodic": "as a periodic birth",
    "role guard": "because its role had died out",
    "floor": "because the team had fallen below min_agents",
}
_PARENTS = {
    "richest": "was the richest agent",
    "poorest": "was the poorest agent",
    "bankrupt": "had just gone bankrupt",
    "least indebted": "was the least indebted of a team that had all gone bankrupt",
}


def explain_agent(run: Recording, event: Record[Born] | Record[Died]) -> Explanation:
    life = _Life(run, event.data.agent)
    sections = [life.birth_section(), life.account_section(), *life.chains(), life.fate_section()]
    return Explanation(event.seq, life.verdict(), sections, list(life.disagreements()))


class _Life:
    def __init__(self, run: Recording, agent: str) -> None:
        self.run, self.agent = run, agent
        self.born = next(birth for birth in run.events(Born) if birth.data.agent == agent)
        self.died = next((death for death in run.events(Died) if death.data.agent == agent), None)
        # Each entry is a transfer and its effect. Paying oneself makes two entries.
        self.entries = [
            (record, sign * record.data.amount)
            for record in run.events(MoneyTransferred, start=self.born.seq)
            for sign, account in ((-1, record.data.payer), (1, record.data.payee))
            if account == agent and record.data.reason != "write-off"
        ]
        self.wealth = sum(amount for _, amount in self.entries)
        self.items: dict[str, list[int]] = defaultdict(list)
        for record, amount in self.entries:
            reason = record.data.reason
            self.items[_ITEMS.get((reason, amount > 0), reason)].append(amount)

    def verdict(self) -> str:
        birth = self.born.data
        origin = f"was born to {birth.parent} after episode {birth.after}"
        if birth.parent is None:
            origin = "was a founder" if birth.kind == "founder" else "came from an exported team"
        if not self.entries:
            return f"{self.agent} {origin}, and no money moved to it or from it."
        earned = sum(
            sum(each) for name, each in self.items.items() if name != "endowment" and sum(each) > 0
        )
        endowment = sum(self.items.get("endowment", ()))
        costs = {name: -sum(each) for name, each in self.items.items() if sum(each) < 0}
        spent = " and ".join(f"{_amount(amount)} in {name}" for name, amount in costs.items())
        end = f"went bankrupt in episode {self.died.data.after}" if self.died else "survives"
        return (
            f"{self.agent} {origin}, and {end} with {_amount(self.wealth)}. It started with "
            f"{_amount(endowment)}, earned {_amount(earned)} and spent {spent or 'nothing'}."
        )

    def birth_section(self) -> Section:
        birth, seqs = self.born.data, [self.born.seq]
        if birth.parent is None:
            return Section("Birth", f"Its role is {birth.role}.", _prompts(birth), seqs=seqs)
        parent = next(b for b in self.run.causes(self.born, Born) if b.data.agent == birth.parent)
        rule = _PARENTS[str(birth.parent_rule)]
        if next(self.run.events(Terms)).data.selection == "role" and rule.endswith(" agent"):
            rule += " of its role"
        text = f"It was born {_BIRTH_REASONS[birth.reason]}. Its parent was {birth.parent}, "
        text += f"which {rule}."
        for call in self.run.causes(self.born, LlmCalled):
            shown = f"the parent's prompts{f' and episode {birth.failure}' * bool(birth.failure)}"
            text += f" In this {birth.kind} birth, {call.data.model} was shown {shown}"
            text += f", and its reply at event {call.seq} was {call.data.outcome}."
            seqs.append(call.seq)
        if diff := text_diff(_prompts(parent.data), _prompts(birth)):
            return Section("Birth", text, diff=diff, seqs=seqs)
        return Section("Birth", f"{text} It has its parent's prompts.", _prompts(birth), seqs=seqs)

    def account_section(self) -> Section:
        rows = [
            {"item": name, "transfers": len(amounts), "amount": sum(amounts)}
            for name, amounts in self.items.items()
        ]
        rows.append({"item": "wealth", "transfers": len(self.entries), "amount": self.wealth})
        return Section("Account", "Amounts are in millionths, as in the log.", rows=rows)

    def chains(self) -> Iterator[Section]:
        """The episodes in which it acted, with its net income from each."""
        nets: dict[str, int] = defaultdict(int)
        for record, amount in self.entries:
            if record.data.reason in ("bid", "reward", "path reward"):  # each cites its episode
                nets[self.run[record.causes[-1]].data["episode"]] += amount
        if not nets:
            return
        transcripts = self.run.view(Episodes).transcripts
        largest = set(sorted(nets, key=lambda episode: -abs(nets[episode]))[:_MAX_CHAINS])
        rows: list[dict[str, Any]] = [
            {
                "seq": (each.scored or each.started).seq,
                "episode": episode,
                "chain": " → ".join(str(turn.actor) for turn in each.turns),
                "score": each.scored and each.scored.data.score,
                "net": nets[episode],
            }
            for episode, each in transcripts.items()
            if episode in largest
        ]
        text = "Each agent in a chain pays its bid to the one before it."
        if rest := [net for episode, net in nets.items() if episode not in largest]:
            text += f" These moved the most money. The other {len(rest)} net {sum(rest)}."
        yield Section("Chains", text, rows=rows)

    def fate_section(self) -> Section:
        text = "".join(map(self._wins_in, _PHASES)) or "It never woke. "
        if self.died is None:
            return Section("Fate", f"{text}It survives, as no settlement has found it below 0.")
        balance, fatal = 0, self.entries[0][0]
        for record, amount in self.entries:
            fatal = record if balance >= 0 > balance + amount else fatal
            balance += amount
        text += (
            f"The {fatal.data.reason} at event {fatal.seq} took it below 0, "
            f"and it was removed as {self.died.data.reason}."
        )
        return Section("Fate", text, seqs=[fatal.seq, self.died.seq])

    def _wins_in(self, phase: str) -> str:
        run, agent = self.run, self.agent
        episodes = {e.data.episode for e in run.events(EpisodeStarted) if e.data.phase == phase}
        woken = (w.data for w in run.events(AgentsWoken) if w.data.episode in episodes)
        woke = sum(agent in each.eligible for each in woken)
        won = sum(w.actor == agent for w in run.events(AuctionWon) if w.data.episode in episodes)
        if not woke:
            return ""
        return f"In {_PHASES[phase]} it won {won} of the {woke} steps that it woke for. "

    def disagreements(self) -> Iterator[str]:
        birth = self.born.data
        logged = self.died.data.wealth if self.died else self.run.view(Wealth)[self.agent]
        if self.wealth != logged:
            yield f"the account comes to {self.wealth}, and the log has {logged}"
        if self.died and self.wealth >= 0:
            yield f"event {self.died.seq}: it was removed, but it was not in debt"
        if birth.parent_rule in ("richest", "poorest"):
            team = self.run.view(Team, at=self.born.seq - 1)
            role = birth.role if team.terms.selection == "role" else None
            chosen = team.richest(role) if birth.parent_rule == "richest" else team.poorest(role)
            if chosen.id != birth.parent:
                yield f"event {self.born.seq}: the {birth.parent_rule} agent was {chosen.id}"


def _prompts(birth: Born) -> str:
    return f"Strategy: {birth.strategy}\nWhen to act: {birth.wake_up}"


def _amount(millionths: int) -> str:
    return f"{Decimal(millionths).scaleb(-6).normalize():f}"
