"""The events from which `trust`, `q_tables` and `latents` are folded. Any scenario may emit them.

Credit follows `causes`: rewards cite the `advice.adopted` that earned them, and a reflection cites
the rewards that it looks back on.
"""

from simledger.events.event import Event


class LearningStarted(Event, tag="learning.started"):
    """Who learns, and how fast. Without this event, the defaults hold for whoever is rewarded."""

    agents: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()  # if none are named, an untried action is always assumed
    initial_trust: float = 0.4
    trust_rate: float = 0.1
    trust_for_adoption: float = 0.05
    q_rate: float = 0.1
    discount: float = 0.9
    private_weight: float = 1.0
    shared_weight: float = 1.0
    latent_rate: float = 0.2
    latent_rate_for_adoption: float = 0.2
    latent_rate_for_reward: float = 0.1
    latent_rate_limits: tuple[float, float] = (0.05, 0.8)


class Reward(Event):
    """`standing` is a change in reputation. A rise earns trust, and a fall costs none."""

    agent: str
    private: float = 0.0
    shared: float = 0.0
    standing: float = 0.0


class RewardsPaid(Event, tag="rewards.paid"):
    """What one step earned. No `action`: Q learns nothing. No `next_state`: the episode ended."""

    rewards: tuple[Reward, ...]
    state: str = ""
    action: str | None = None
    next_state: str | None = None


class AgentReflected(Event, tag="agent.reflected"):
    """The agent's latent vector moves toward the `text.embedded` whose seq is `embedding`."""

    agent: str
    embedding: int


class LatentsCleared(Event, tag="latents.cleared"):
    """Each agent's next reflection sets its latent vector anew."""
