"""One auction in simledger and five other tools, side by side.

Usage: python against_peers.py PEERS_PYTHON, the interpreter that has `peers/requirements.txt`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import simledger

OURS = ("simledger", "simledger_function")
PEERS = ("eventsourcing", "langgraph", "activegraph", "dbos", "inspect_ai")
ROUNDS, REPEATS = 250, 3
CALLS = 4 * ROUNDS
NO_TRACING = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


def phase(python, tool, name, folder):
    script = Path(__file__).parent / "peers" / "phase.py"
    command = [python, script, tool, name, str(ROUNDS), folder]
    done = subprocess.run(command, env=os.environ | NO_TRACING, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main(peers_python):
    pythons = dict.fromkeys(OURS, sys.executable) | dict.fromkeys(PEERS, peers_python)
    records, replays = ({tool: [] for tool in pythons} for _ in range(2))
    for _ in range(REPEATS):  # in turns, so that a change in load reaches every tool
        for tool, python in pythons.items():
            with TemporaryDirectory() as folder:
                records[tool].append(phase(python, tool, "record", folder))
                replays[tool].append(phase(python, tool, "replay", folder))
                if tool == "simledger":
                    packed = (
                        simledger.pack("run", Path(folder, "pack"), store=folder).stat().st_size
                    )
    print(f"{CALLS:,} calls, best of {REPEATS}\n")
    print("| Tool | Calls/s | Record, wall / CPU s | Re-run, wall / CPU s | B/call | Durability |")
    print("| --- | --: | --: | --: | --: | --- |")
    for tool in pythons:
        record, replay = (
            min(each[tool], key=lambda m: m.get("wall_s", 0)) for each in (records, replays)
        )
        times = [
            f"{m['wall_s']:.3f} / {m['cpu_s']:.3f}" if m else "cannot" for m in (record, replay)
        ]
        rate, size = f"{CALLS / record['wall_s']:,.0f}", f"{record['bytes'] / CALLS:,.0f}"
        print("|", " | ".join([tool, rate, *times, size, record["durability"]]), "|")
    print(f"\nsimledger, packed: {packed / CALLS:.0f} bytes a call")


if __name__ == "__main__":
    main(sys.argv[1])
