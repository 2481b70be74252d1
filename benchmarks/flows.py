"""How well and how fast `flows` finds quotations.

With no argument, it times a made-up society. Given the folder of a clone of one of these, it plays
that project's conversations again as runs, and compares `flows` with who was shown what:

    mingyin1/Agents_Failure_Attribution, microsoft/competeai, vinid/NegotiationArena

NegotiationArena logs each prompt. The others log only the transcript, so prompts are rebuilt from
it in several of the ways that programs do it.
"""

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import simledger
from simledger import LlmCalled, Run


class Turn(NamedTuple):
    actor: str
    messages: list[dict[str, str]]
    reply: str
    shown: set[int]  # the earlier turns that its prompt holds


def record(turns: list[Turn], store: str) -> simledger.Recording:
    replies = (turn.reply for turn in turns)

    @simledger.scenario(rules=lambda request: next(replies))
    async def talk(run: Run) -> None:
        for turn in turns:
            await run.chat(turn.messages, actor=turn.actor, attempts=1)

    return simledger.record(talk, store=store, allow_fake_keys=True)


def rebuilt(said: list[tuple[str | None, str]], style: str) -> list[Turn]:
    """`said` has None for the speaker of an instruction. Only `chat` shows every earlier turn."""
    turns, luck, notices = list[Turn](), random.Random(len(said)), list[str]()
    reviews: dict[int, str] = {}
    for actor, text in said:
        if actor is None:
            notices = [*notices[-2:], text]
            continue
        seen = list(range(len(turns)))
        seen = seen if style == "chat" else sorted(luck.sample(seen[-6:], min(3, len(seen))))
        pairs = [(turns[each].actor, turns[each].reply) for each in seen]
        system = {"role": "system", "content": "\n".join([f"You are {actor}.", *notices])}
        if style == "chat":
            rest = [
                {"role": "assistant" if who == actor else "user", "name": who, "content": what}
                for who, what in pairs
            ]
        else:
            content = {
                "window": "\n".join(f"{who}: {' '.join(what.split())}" for who, what in pairs),
                "json": json.dumps([{"from": who, "text": what} for who, what in pairs]),
                "cut": "\n".join(f"{who}: {what[:300]}" for who, what in pairs),
            }[style]
            rest = [{"role": "user", "content": f"So far:\n{content}\nIt is your turn."}]
        # CompeteAI's notices list earlier reviews, each the `comment` of a reply.
        listed = {number for number, review in reviews.items() if review in system["content"]}
        if review := re.search(r'"comment"\s*:\s*"([^"]{40,})"', text):
            reviews[len(turns)] = review[1]
        turns.append(Turn(actor, [system, *rest], text, {*seen, *listed}))
    return turns


def transcripts(folder: Path) -> Iterator[list[tuple[str | None, str]]]:
    for file in sorted(folder.glob("Who&When/*/*.json")):
        log = json.loads(file.read_text("utf-8"))
        said = [(each.get("name") or each["role"], each["content"]) for each in log["history"]]
        yield [(None, log["question"]), *((who.split(" (")[0], what) for who, what in said)]
    for file in sorted(folder.glob("logs/group_*/group_dine_*")):
        _, *parts = re.split(r"^\[(\w+)->[^\]]*\]: ", file.read_text("utf-8"), flags=re.MULTILINE)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        yield [(None if who == "System" else who, what.strip()) for who, what in pairs][:120]


def negotiations(folder: Path) -> Iterator[list[Turn]]:
    """Each player is shown all of its own replies, and the public part of the other's."""
    for file in sorted(folder.glob("**/.logs/**/game_state.json")):
        players = json.loads(file.read_text("utf-8"))["players"]
        replies = [
            (place, player["agent_name"], player["conversation"])
            for player in players
            for place, message in enumerate(player["conversation"])
            if message["role"] == "assistant"
        ]
        first, second = ([r for r in replies if r[1] == p["agent_name"]] for p in players)
        ordered = [
            each for pair in zip(first, [*second, None], strict=False) for each in pair if each
        ]
        yield [
            Turn(actor, chat[:place], chat[place]["content"], set(range(number)))
            for number, (place, actor, chat) in enumerate(ordered)
        ]


def score(conversations: list[list[Turn]]) -> dict[str, Any]:
    """A row with several candidates names no source, so its quotation counts as missed."""
    counts = Counter[str]()
    for turns in conversations:
        if len(turns) < 2 or not all(turn.reply.strip() for turn in turns):
            continue
        with TemporaryDirectory() as store:
            run = record(turns, store)
            number = {seq: place for place, seq in enumerate(run.seqs(LlmCalled.tag))}
            rows = run.sql("SELECT source, target, candidates FROM flows")
        truth = {(source, target) for target, turn in enumerate(turns) for source in turn.shown}
        found = {(number[r["source"]], number[r["target"]]) for r in rows if r["source"]}
        listed = {(number[seq], number[r["target"]]) for r in rows for seq in r["candidates"]}
        counts.update(logs=1, true=len(truth), found=len(found), right=len(found & truth))
        counts.update(listed=len(truth & listed - found))
    return {
        "logs": counts["logs"],
        "quotations": counts["true"],
        "precision": round(counts["right"] / counts["found"], 4),
        "recall": round(counts["right"] / counts["true"], 4),
        "recall_with_candidates": round((counts["right"] + counts["listed"]) / counts["true"], 4),
    }


def society(calls: int) -> list[Turn]:
    """Prompts of 2 KB: instructions, notes that no one said, and five replies, two of them cut."""
    luck, turns = random.Random(0), list[Turn]()
    vocabulary = ["".join(luck.choices("etaoinshrdlu", k=luck.randint(2, 8))) for _ in range(5000)]

    def text(words: int) -> str:
        return " ".join(vocabulary[int(5000 ** luck.random()) - 1] for _ in range(words)) + "."

    rules = text(70)
    for number in range(calls):
        seen = luck.sample(range(max(0, number - 500), number), min(5, number))
        lines = [
            f"{turns[each].actor}: {turns[each].reply[: 140 if place < 2 else None]}"
            for place, each in enumerate(seen)
        ]
        messages = [{"role": "user", "content": "\n".join([rules, text(85), *lines])}]
        turns.append(Turn(f"agent{number % 200}", messages, text(50), set(seen)))
    return turns


def time_the_query(store: str) -> None:
    began = time.perf_counter()
    [row] = simledger.sql("SELECT count(*) AS flows FROM flows", store=store)
    status = Path("/proc/self/status")  # getrusage also counts what the parent process held
    peak = re.findall(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else []
    cpu_s = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
    times = {"seconds": round(time.perf_counter() - began, 1), "cpu_s": round(cpu_s, 1)}
    print(json.dumps(row | times | {"peak_mb": int(peak[0]) // 1024 if peak else None}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--logs", default="1:2", help="FIRST:STEP. 1:2 takes every second log.")
    parser.add_argument("--query", help=argparse.SUPPRESS)
    given = parser.parse_args()
    first, step = map(int, given.logs.split(":"))
    if given.query:
        time_the_query(given.query)
    elif given.folder is None:
        for calls in 5_000, 20_000:
            turns = society(calls)
            size = sum(len(turn.messages[0]["content"]) for turn in turns) // calls
            print(f"{calls:,} calls, {size:,} bytes a prompt:", end=" ", flush=True)
            with TemporaryDirectory() as store:
                record(turns, store)
                subprocess.run([sys.executable, __file__, "--query", store], check=True)
    elif said := list(transcripts(given.folder))[first::step]:
        for style in "chat", "window", "json", "cut":
            print(style, json.dumps(score([rebuilt(each, style) for each in said])), flush=True)
    else:
        print(json.dumps(score(list(negotiations(given.folder))[first::step])))


if __name__ == "__main__":
    main()
