"""Reading and forging logs with the standard library alone, as an independent answer."""

import json
from hashlib import sha256
from pathlib import Path


def read(path):
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n")[:-1]]


def of_type(path, tag):
    return [event for event in read(path) if event["type"] == tag]


def write_chained(path, events):
    """Write events with fresh hashes, as a forger who knows the format would."""
    previous, lines = "", []
    for event in events:
        unhashed = {key: value for key, value in event.items() if key != "hash"}
        body = json.dumps(unhashed, separators=(",", ":"), ensure_ascii=False)[:-1]
        previous = sha256((previous + body).encode()).hexdigest()
        lines.append(f'{body},"hash":"{previous}"}}\n')
    Path(path).write_bytes("".join(lines).encode())


def forge(path, seq, /, **changes):
    """Change one event's data, and fix the chain."""
    events = read(path)
    events[seq]["data"].update(changes)
    write_chained(path, events)
