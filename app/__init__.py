"""Record, replay, query and audit societies of LLM agents. `docs/api.md` describes each name."""

# `replay` is also a subpackage. Importing `api` loads that first, so the function keeps the name.
from simledger import notebooks
from simledger.api import (
    diff,
    fork,
    load,
    pack,
    record,
    replay,
    resume,
    sql,
    state,
    verify,
    what_if,
    why,
)
from simledger.definition import Demo, Scenario, scenario
from simledger.engine.config import InputFile
from simledger.engine.gates import Candidate, Gate
from simledger.engine.gateway.models import Model
from simledger.engine.gateway.requests import Request, Response
from simledger.engine.random import Stream
from simledger.engine.replies import EffectFailed, Embedding, Reply, Result, UnusableReply
from simledger.engine.run import Run, Verdict
from simledger.events.core import EffectRan, LlmCalled, TextEmbedded
from simledger.events.errors import (
    BadInput,
    DamagedLog,
    Diverged,
    OverBudget,
    ScenarioFailed,
    SimledgerError,
    Stopped,
)
from simledger.events.event import Event, Record
from simledger.events.learning import (
    AgentReflected,
    LatentsCleared,
    LearningStarted,
    Reward,
    RewardsPaid,
)
from simledger.events.shared import (
    AdviceAdopted,
    AgentBorn,
    AgentDied,
    BidPlaced,
    DecisionMade,
    EditAdopted,
    EditProposed,
    GateDecided,
    MoneyTransferred,
    PairEvaluated,
)
from simledger.projections import portable
from simledger.projections.latents import Latents
from simledger.projections.lineage import Lineage
from simledger.projections.projection import Projection, on
from simledger.projections.q_tables import QTables
from simledger.projections.trust import Trust
from simledger.projections.usage import Usage
from simledger.projections.wealth import Wealth
from simledger.replay.differences import text_diff
from simledger.replay.explanation import Explanation, Section
from simledger.replay.recording import Recording
from simledger.reporting import report, save_figures
from simledger.studies import Study, estimate, load_study, replay_study, sweep, verify_study

notebooks.install()

__all__ = [
    "AdviceAdopted",
    "AgentBorn",
    "AgentDied",
    "AgentReflected",
    "BadInput",
    "BidPlaced",
    "Candidate",
    "DamagedLog",
    "DecisionMade",
    "Demo",
    "Diverged",
    "EditAdopted",
    "EditProposed",
    "EffectFailed",
    "EffectRan",
    "Embedding",
    "Event",
    "Explanation",
    "Gate",
    "GateDecided",
    "InputFile",
    "Latents",
    "LatentsCleared",
    "LearningStarted",
    "Lineage",
    "LlmCalled",
    "Model",
    "MoneyTransferred",
    "OverBudget",
    "PairEvaluated",
    "Projection",
    "QTables",
    "Record",
    "Recording",
    "Reply",
    "Request",
    "Response",
    "Result",
    "Reward",
    "RewardsPaid",
    "Run",
    "Scenario",
    "ScenarioFailed",
    "Section",
    "SimledgerError",
    "Stopped",
    "Stream",
    "Study",
    "TextEmbedded",
    "Trust",
    "UnusableReply",
    "Usage",
    "Verdict",
    "Wealth",
    "diff",
    "estimate",
    "fork",
    "load",
    "load_study",
    "on",
    "pack",
    "portable",
    "record",
    "replay",
    "replay_study",
    "report",
    "resume",
    "save_figures",
    "scenario",
    "sql",
    "state",
    "sweep",
    "text_diff",
    "verify",
    "verify_study",
    "what_if",
    "why",
]
