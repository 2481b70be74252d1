"""Time one phase of one tool in this fresh process, and check its result.

Usage: python phase.py TOOL record|replay ROUNDS FOLDER. Imports and set-up are not timed.
"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

import workload


def main(tool_name, phase, rounds, folder):
    tool, rounds, folder = import_module(f"with_{tool_name}"), int(rounds), Path(folder)
    if not hasattr(tool, phase):
        return {}
    handle = tool.setup(folder)
    wall, cpu = time.perf_counter(), time.process_time()
    balances = getattr(tool, phase)(handle, rounds)
    measured = {"wall_s": time.perf_counter() - wall, "cpu_s": time.process_time() - cpu}
    if hasattr(tool, "teardown"):
        tool.teardown(handle)
    assert workload.model_calls == (4 * rounds if phase == "record" else 0)
    assert balances == workload.expected_balances(rounds)
    if phase == "record":
        measured["bytes"] = sum(f.stat().st_size for f in folder.rglob("*") if f.is_file())
        assert tuple(tool.count_stored(folder)) == (4 * rounds, 4 * rounds, rounds)
    return measured | {"durability": tool.DURABILITY}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
