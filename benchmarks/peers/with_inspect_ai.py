"""The auction in inspect-ai."""

import json
import os

from inspect_ai import Task
from inspect_ai import eval as run_eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, transcript
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, ModelOutput, ModelUsage, get_model
from inspect_ai.solver import solver
from workload import BIDDERS, SYSTEM, stub_llm, user_prompt

DURABILITY = "plain files"


def mock(messages, *_):
    out = ModelOutput.from_content("mockllm", stub_llm(messages[0].text, messages[1].text))
    out.usage = ModelUsage(
        input_tokens=375, output_tokens=25, total_tokens=400
    )  # avoids the tokenizer
    return out


@solver
def auction(rounds):
    async def solve(state, generate):  # one sample, because each round depends on the last
        balances, price = dict.fromkeys(BIDDERS, 0), 0
        for rnd in range(rounds):
            bids = {}
            for b in BIDDERS:
                messages = [
                    ChatMessageSystem(content=SYSTEM),
                    ChatMessageUser(content=user_prompt(rnd, b, price)),
                ]
                bids[b] = json.loads((await get_model().generate(messages, cache=True)).completion)[
                    "bid"
                ]
            for b in BIDDERS:
                transcript().info({"round": rnd, "bidder": b, "amount": bids[b]}, source="bid")
            winner = max(BIDDERS, key=bids.get)
            price = bids[winner]
            balances[winner] -= price
            transcript().info({"round": rnd, "winner": winner, "price": price}, source="payment")
        state.store.set("balances", balances)
        return state

    return solve


def record(directory, rounds, logs="logs", **options):
    model = get_model("mockllm/model")
    model.api.outputs = mock  # custom_outputs=mock would limit the cache to this one process
    task = Task(dataset=[Sample(input="auction")], solver=auction(rounds))
    log = run_eval(task, model=model, log_dir=str(directory / logs), display="none", **options)[0]
    return log.samples[0].store.get("balances")


def replay(directory, rounds):  # runs the eval again on the warm cache
    return record(directory, rounds, logs="replay-logs")


def setup(directory):
    os.environ["INSPECT_CACHE_DIR"] = str(directory / "cache")
    return directory


def stored_sample(directory):
    return read_eval_log(str(next((directory / "logs").glob("*.eval")))).samples[0]


def count_stored(directory):
    kinds = [getattr(e, "source", None) or e.event for e in stored_sample(directory).events]
    return kinds.count("model"), kinds.count("bid"), kinds.count("payment")
