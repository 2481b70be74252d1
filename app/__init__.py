"""Record, replay, query and audit societies of LLM agents. `docs/api.md` describes each name."""

from simledger import api, labelling, notebooks, reporting, studies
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
from simledger.keywords import with_keywords
from simledger.programs.inside import actor, emit, result, transfer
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
from simledger.studies import Study

record = with_keywords(api.record)
resume = with_keywords(api.resume)
exec = with_keywords(api.exec_)
fork = with_keywords(api.fork)
load = with_keywords(api.load)
verify = with_keywords(api.verify)
state = with_keywords(api.state)
why = with_keywords(api.why)
diff = with_keywords(api.diff)
what_if = with_keywords(api.what_if)
pack = with_keywords(api.pack)
sql = with_keywords(api.sql)
label = with_keywords(labelling.label)
sweep = with_keywords(studies.sweep)
estimate = with_keywords(studies.estimate)
load_study = with_keywords(studies.load_study)
replay_study = with_keywords(studies.replay_study)
verify_study = with_keywords(studies.verify_study)
report = with_keywords(reporting.report)
save_figures = with_keywords(reporting.save_figures)
replay = with_keywords(api.replay)  # takes the name from the subpackage, which is loaded by now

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
    "actor",
    "diff",
    "emit",
    "estimate",
    "exec",
    "fork",
    "label",
    "load",
    "load_study",
    "on",
    "pack",
    "portable",
    "record",
    "replay",
    "replay_study",
    "report",
    "result",
    "resume",
    "save_figures",
    "scenario",
    "sql",
    "state",
    "sweep",
    "text_diff",
    "transfer",
    "verify",
    "verify_study",
    "what_if",
    "why",
]
