"""Any questions with answers: a planner, an executor and a verifier that assume no subject."""

from simledger.scenarios.economy.domain import Domain, Role
from simledger.tasks import FINAL_LINE


class General(Domain):
    name = "general"
    roles = (
        Role(
            "planner",
            "Say what the task asks for and how to approach it, in under 80 words.",
            wake_up="Act when there is no plan yet, or the plan has failed.",
        ),
        Role(
            "executor",
            "Follow the plan and propose an answer with your reasons, in under 120 words.",
            wake_up="Act when there is a plan, and no sound answer has been proposed.",
        ),
        Role(
            "verifier",
            f"Check the work so far and give the team's answer, in under 80 words. {FINAL_LINE}",
            wake_up="Act when an answer has been proposed.",
            answers=True,
        ),
    )
