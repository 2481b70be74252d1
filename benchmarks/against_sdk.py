"""Calls a second against a slow server, beside plain asyncio and the openai SDK as it comes."""

import asyncio
import time
from tempfile import TemporaryDirectory

import openai
import slow_server

import simledger


def prompt(agent, turn):
    return [{"role": "user", "content": f"Agent {agent}, turn {turn}. Bid."}]


def with_sdk(url, model, agents, turns, concurrency):
    async def everyone():
        slots = asyncio.Semaphore(concurrency)

        async def talk(agent):
            for turn in range(turns):
                async with slots:
                    await client.chat.completions.create(model=model, messages=prompt(agent, turn))

        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            await asyncio.gather(*map(talk, range(agents)))

    asyncio.run(everyone())


def with_simledger(url, model, agents, turns, concurrency, order="request"):
    @simledger.scenario
    async def crowd(run):
        async def talk(agent):
            for turn in range(turns):
                await run.chat(prompt(agent, turn))

        await run.gather(*map(talk, range(agents)))

    with TemporaryDirectory() as store:
        simledger.record(
            crowd, model=model, base_url=url, concurrency=concurrency, order=order, store=store
        )


def seconds(client, *arguments):
    began = time.perf_counter()
    client(*arguments)
    return time.perf_counter() - began


def compare(title, url, model, agents, turns, concurrency, orders=("request",)):
    work = (url, model, agents, turns, concurrency)
    sdk = agents * turns / seconds(with_sdk, *work)
    print(f"{title}, concurrency {concurrency}\n  the SDK: {sdk:,.0f} calls/s")
    for order in orders:
        ours = agents * turns / seconds(with_simledger, *work, order)
        print(f"  simledger, {order} order: {ours:,.0f} calls/s, {ours / sdk:.2f} times the SDK")


async def slow_function(request):
    await asyncio.sleep(slow_server.MEDIAN_S)
    return "5"


def main():
    with slow_server.running() as url:
        for client in (with_sdk, with_simledger):  # so that no row pays for imports
            client(url, "instant", 1, 1, 1)
        compare("64 agents, 20 calls each", url, "log-normal", 64, 20, 64, ("arrival", "request"))
        for concurrency in (256, 1000):
            compare("4,000 agents, 2 calls each", url, "steady", 4000, 2, concurrency)
    taken = seconds(with_simledger, None, slow_function, 32, 1, 32)
    print(f"32 calls to an async function that takes 0.2 s: {taken:.2f} s")


if __name__ == "__main__":
    main()
