"""How time, memory and size grow, measured on whole commands in fresh processes."""

import json
import os
import subprocess
import sys
import time
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

PEERS = Path(__file__).parent.absolute() / "peers"
EVENTS_A_ROUND = 13
SIZES = (100_000, 1_000_000)
RECORD = """
import sys, with_simledger as auction
getattr(auction, sys.argv[1])(sys.argv[2], int(sys.argv[3]))
"""
CHAT = """
import sys, simledger

@simledger.scenario(rules=lambda request: f"Reply {len(request.messages)}. " * 20)
async def chat(run):
    messages = []
    for turn in range(int(sys.argv[1])):
        messages.append({"role": "user", "content": f"Turn {turn}. " * 20})
        messages.append((await run.chat(messages)).message)

simledger.record(chat, store=sys.argv[2], name="chat")
"""
MEMORY = """
import sys, simledger

@simledger.scenario(rules=lambda request: f"{request.key * 4:.200}")
async def memory(run):
    prompt = "What you remember:"
    for _ in range(int(sys.argv[1])):
        prompt += (await run.chat(prompt)).text

simledger.record(memory, store=sys.argv[2], name="memory")
"""
SOCIETY = """
import sys, simledger

@simledger.scenario(rules=lambda request: str(request.seed % 100))
async def society(run):
    async def live(name):
        system = {"role": "system", "content": "You trade in a market. " * 50}
        memory = f"You are {name}."
        for round in range(10):
            reply = await run.chat([system, {"role": "user", "content": memory}], actor=name)
            run.transfer(name, "market", int(reply.text), causes=[reply])
            memory += f" In round {round} you paid {reply.text}."

    await run.gather(*(live(f"agent-{n}") for n in range(10_000)))

if sys.argv[1] == "record":
    simledger.record(society, store=sys.argv[2], name="society")
else:
    simledger.replay("society", society, store=sys.argv[2])
"""


def measure(*arguments, repeats=1):
    """The best wall time in seconds and the peak memory in MB of `python ARGUMENTS`."""
    samples = []
    for _ in range(repeats):
        began = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=PEERS, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, command
        samples.append((time.perf_counter() - began, usage.ru_maxrss / 1024))
    return min(samples)


def command(store, *arguments, repeats=1):
    return measure("-m", "simledger", *arguments, "--store", store, repeats=repeats)


def bare_verify(path, decode):
    began, head = time.perf_counter(), b""
    with path.open("rb") as log:
        for line in log:
            head = sha256(head + line[:-76]).hexdigest().encode()
            assert decode(line)["hash"] == head.decode()
    return time.perf_counter() - began


def growth(store, events):
    rounds = events // EVENTS_A_ROUND
    return {
        "record": measure("-c", RECORD, "record", store, rounds),
        "replay": measure("-c", RECORD, "replay", store, rounds),
        "verify": command(store, "verify", "run", repeats=3),
        "state, with no cache": command(store, "state", "run", "wealth"),
    }


def long_memories(scratch):
    for rounds in (100, 1000):
        measure("-c", MEMORY, rounds, scratch / str(rounds))
    short, long = ((scratch / f"{n}/memory/events.jsonl").stat().st_size for n in (100, 1000))
    print(f"a growing prompt, 100 to 1,000 rounds: {short / 1e6:.2f} MB to {long / 1e6:.2f} MB")
    for query in ("SELECT count(*) FROM calls", "SELECT max(length(reply)) FROM calls"):
        print(f"  {query}: {command(scratch / '1000', 'sql', query)[1]:.0f} MB")


def large_society(store):
    query = "SELECT actor, count(*), sum(length(reply)) FROM calls GROUP BY 1"
    phases = {phase: measure("-c", SOCIETY, phase, store) for phase in ("record", "replay")}
    for phase, (seconds, megabytes) in (phases | {"query": command(store, "sql", query)}).items():
        print(f"10,000 agents for 10 rounds, {phase}: {seconds:.1f} s, {megabytes:.0f} MB")


def main(scratch):
    long_memories(scratch / "memory")
    large_society(scratch / "society")
    small, large = (growth(scratch / str(size), size) for size in SIZES)
    print("| | 100,000 events | 1,000,000 events | Ratio | Peak memory |")
    print("| --- | --: | --: | --: | --: |")
    for name, (seconds, megabytes) in large.items():
        before = small[name][0]
        print(
            f"| {name} | {before:.2f} s | {seconds:.2f} s | {seconds / before:.1f} "
            f"| {megabytes:.0f} MB |"
        )

    store, query = scratch / str(SIZES[1]), "SELECT actor, sum(amount) FROM bid_placed GROUP BY 1"
    for name, decode in ("json", json.loads), ("msgspec", msgspec.json.decode):
        bare_s = min(bare_verify(store / "run/events.jsonl", decode) for _ in range(3))
        print(f"verify over a bare {name} loop ({bare_s:.2f} s): {large['verify'][0] / bare_s:.2f}")
    print(f"first query, which builds the cache: {command(store, 'sql', query)[0]:.2f} s")
    late = SIZES[1] - 100
    for arguments in ("sql", query), ("why", "run", late), ("state", "run", "wealth", "--at", late):
        print(f"{arguments[0]}, warm: {command(store, *arguments, repeats=3)[0]:.2f} s")

    for turns in (200, 2000):
        measure("-c", CHAT, turns, scratch / f"chat{turns}")
    short, long = ((scratch / f"chat{n}/chat/events.jsonl").stat().st_size for n in (200, 2000))
    print(f"a chat of 2,000 turns over one of 200: {long / short:.1f} times the bytes")
    print(f"--help: {measure('-m', 'simledger', '--help', repeats=5)[0]:.2f} s")
    print(f"import simledger: {measure('-c', 'import simledger', repeats=5)[0]:.2f} s")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
