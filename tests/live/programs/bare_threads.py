"""Bare threads post to one board as their replies come, each in a mood of its own."""

import random
import threading

from openai import OpenAI

client, board, start = OpenAI(), [], threading.Barrier(4)


def villager(name):
    prompt = "Open the meeting."
    start.wait()
    for _ in range(3):
        messages = [{"role": "user", "content": prompt}]
        reply = client.chat.completions.create(model="small", messages=messages)
        board.append(f"{name}: {reply.choices[0].message.content}")
        prompt = f"Your mood is {random.random()}. The board: {board[-4:]}"


threads = [threading.Thread(target=villager, args=[name]) for name in ("ada", "bo", "cy", "di")]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(*board, sep="\n")
