"""Gemini's and Ollama's own SDKs, at the addresses in its arguments, under uvloop."""

import asyncio
import random
import sys

import ollama
import uvloop
from google import genai

gemini = genai.Client(api_key="a-key-in-the-source-0123", http_options={"base_url": sys.argv[1]})


async def villager():
    local, models = ollama.AsyncClient(sys.argv[2]), gemini.aio.models
    print((await models.generate_content(model="flash", contents=str(random.random()))).text)
    chunks = await models.generate_content_stream(model="flash", contents=str(random.random()))
    print("".join([chunk.text or "" async for chunk in chunks]))
    messages = [{"role": "user", "content": str(random.random())}]
    parts = await local.chat("small", messages, stream=True)
    print("".join([part.message.content async for part in parts]))
    print((await local.generate("small", str(random.random()))).response)


async def main():
    await asyncio.gather(villager(), villager())


uvloop.run(main())
