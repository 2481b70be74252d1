"""How much each model was asked, and how its replies turned out."""

from collections import Counter, defaultdict

from simledger.events.core import LlmCalled
from simledger.events.event import Record
from simledger.projections.projection import Projection, on


class Usage(Projection, name="usage"):
    def __init__(self) -> None:
        self.by_model: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @on(LlmCalled)
    def called(self, record: Record[LlmCalled]) -> None:
        call = record.data
        counts = self.by_model[call.model]
        counts["calls"] += 1
        counts["input_tokens"] += call.input_tokens or 0
        counts["output_tokens"] += call.output_tokens or 0
        counts[call.outcome] += 1

    def total(self, count: str) -> int:
        """The sum over models of "calls", "input_tokens", "output_tokens" or an outcome."""
        return sum(counts[count] for counts in self.by_model.values())

    def state(self) -> dict[str, dict[str, int]]:
        return {model: dict(counts) for model, counts in self.by_model.items()}
