"""Calls a second against a server that takes 200 ms, beside the bare async openai SDK."""

import asyncio
import json
import multiprocessing
import socket
import time
from tempfile import TemporaryDirectory

import openai

import simledger

CONCURRENCY, TURNS, LATENCY_S, REPEATS = 64, 40, 0.2, 3
CHOICE = {"message": {"role": "assistant", "content": "5"}, "finish_reason": "stop"}
BODY = json.dumps({"choices": [CHOICE], "usage": {"prompt_tokens": 9, "completion_tokens": 1}})
HEAD = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(BODY)}\r\n\r\n"


def serve(listener):
    async def answer(reader, writer):
        while line := await reader.readline():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
            elif line == b"\r\n":
                await reader.readexactly(length)
                await asyncio.sleep(LATENCY_S)
                writer.write((HEAD + BODY).encode())

    async def forever():
        await (await asyncio.start_server(answer, sock=listener, backlog=512)).serve_forever()

    asyncio.run(forever())


def prompt(agent, turn):
    return [{"role": "user", "content": f"Agent {agent}, turn {turn}. Bid."}]


def bare(url):
    async def talk(client, agent):
        for turn in range(TURNS):
            await client.chat.completions.create(model="gpt-4o-mini", messages=prompt(agent, turn))

    async def everyone():
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            await asyncio.gather(*(talk(client, agent) for agent in range(CONCURRENCY)))

    asyncio.run(everyone())


def recorded(url):
    @simledger.scenario
    async def crowd(run):
        async def talk(agent):
            for turn in range(TURNS):
                await run.chat(prompt(agent, turn))

        await run.gather(*map(talk, range(CONCURRENCY)))

    with TemporaryDirectory() as store:
        simledger.record(
            crowd, model="gpt-4o-mini", base_url=url, concurrency=CONCURRENCY, store=store
        )


def main():
    listener = socket.create_server(("127.0.0.1", 0))
    server = multiprocessing.Process(target=serve, args=[listener], daemon=True)
    server.start()
    rates = {bare: [], recorded: []}
    for client in [bare, recorded] * REPEATS:
        began = time.perf_counter()
        client(f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
        rates[client].append(CONCURRENCY * TURNS / (time.perf_counter() - began))
    server.kill()
    sdk, ours = max(rates[bare]), max(rates[recorded])
    print(f"bare SDK {sdk:.0f} calls/s, simledger {ours:.0f} calls/s: {ours / sdk:.0%}")


if __name__ == "__main__":
    main()
