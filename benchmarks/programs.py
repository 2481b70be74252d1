"""What `simledger exec` adds to a Python program's calls, and how fast a replay serves them."""

import json
import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import slow_server

PROGRAM = """
import json, statistics, time, openai

client = openai.OpenAI()

def timed(model, n, **more):
    began = time.perf_counter()
    messages = [{"role": "user", "content": f"Call {n}."}]
    reply = client.chat.completions.create(model=model, messages=messages, **more)
    if more:
        next(reply)
    taken = time.perf_counter() - began
    if more:
        list(reply)
    return taken

calls = [timed("instant", n) for n in range(1020)][20:]
streams = [timed("steady", n, stream=True) for n in range(15)]
print(json.dumps({
    "call_ms": statistics.median(calls) * 1000,
    "calls_a_second": len(calls) / sum(calls),
    "first_token_ms": statistics.median(streams) * 1000,
}))
"""


def measure(*simledger, **environment):
    command = [sys.executable, "-c", PROGRAM]
    if simledger:
        command = [sys.executable, "-m", "simledger", *simledger, "--", *command]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main():
    with slow_server.running() as url, TemporaryDirectory() as store:
        direct = measure(OPENAI_BASE_URL=url, OPENAI_API_KEY="none")
        recorded = measure("exec", "--name", "a", "--base-url", url, "--store", store)
        replayed = measure("replay", "a", "--store", store)
    for key, what in ("call_ms", "a call"), ("first_token_ms", "a stream's first token"):
        print(f"{what}, median: {direct[key]:.1f} ms direct, {recorded[key]:.1f} ms recorded")
    print(f"replay: {replayed['calls_a_second']:.0f} calls/s, one at a time")


if __name__ == "__main__":
    main()
