"""How often a what-if's 95% interval covers a planted effect, and how often no effect has p < 0.05.

Each trial records a run with its own seed, and reverses its one decision. A server on loopback
plays the model. Its `output` is normal, with a mean that is 1 higher under the advice. Its `mood`
is skewed, and has the same distribution with the advice and without, though the prompts differ.
`accident` is rare: true 15% of the time with the advice, and 5% without.
"""

import argparse
import json
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from tempfile import TemporaryDirectory
from typing import Any

import simledger
from simledger import AdviceAdopted, DecisionMade, Run

TRUE_EFFECT, RARE_EFFECT = -1.0, -0.1  # on output and on accidents, of not taking the advice


@simledger.scenario
async def advised(run: Run) -> dict[str, float]:
    verdict = run.decide("adoption", "the advice", True)
    if verdict:
        run.emit(AdviceAdopted("the advice", ()), causes=[verdict])
    reply = await run.chat(f"You {'follow' if verdict else 'ignore'} the advice.", parse=json.loads)
    output, mood, accident = reply.value
    weather = run.random("weather").gauss(1, 0.2)
    return {"output": output * weather, "mood": mood, "accident": accident}


@contextmanager
def server(*, honours_seeds: bool) -> Iterator[str]:
    own_luck = random.Random(0)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = request["messages"][-1]["content"]
            luck = random.Random(f"{request['seed']} {prompt}") if honours_seeds else own_luck
            output, mood = luck.gauss("follow" in prompt, 1), luck.expovariate(1)
            text = json.dumps([output, mood, luck.random() < 0.05 + 0.1 * ("follow" in prompt)])
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            body = json.dumps({"choices": [choice]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}/v1"
        listening.shutdown()


def measure(trials: int, samples: int, *, honours_seeds: bool) -> dict[str, float]:
    covered = rare_covered = false_positives = found = 0
    total = 0.0
    with server(honours_seeds=honours_seeds) as url:
        for seed in range(trials):
            with TemporaryDirectory() as store:
                run = simledger.record(advised, seed=seed, model="m", base_url=url, store=store)
                [decision] = run.seqs(DecisionMade.tag)
                result = simledger.what_if(run, decision, samples=samples, base_url=url, workers=1)
            output, mood = result.effects["output"], result.effects["mood"]
            covered += output.low <= TRUE_EFFECT <= output.high
            rare = result.effects["accident"]
            rare_covered += rare.low <= RARE_EFFECT <= rare.high
            found += output.p < 0.05
            false_positives += mood.p < 0.05
            total += output.difference
    counts = {"covered": covered, "rare_covered": rare_covered}
    counts |= {"false_positives": false_positives, "found": found}
    return {"trials": trials, **counts, "mean_effect": round(total / trials, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="For each of the two servers.")
    parser.add_argument("--samples", type=int, default=8)
    given = parser.parse_args()
    for honours_seeds in True, False:
        figures = measure(given.trials, given.samples, honours_seeds=honours_seeds)
        print(json.dumps({"honours_seeds": honours_seeds} | figures), flush=True)


if __name__ == "__main__":
    main()
