"""Anthropic's SDK: one singer streams and one does not, and both add to a song."""

import asyncio

from anthropic import AsyncAnthropic

song = []


async def singer(client, name, is_streamed):
    for _ in range(3):
        messages = [{"role": "user", "content": f"The song so far: {song}"}]
        asked = {"model": "small", "max_tokens": 50, "system": name, "messages": messages}
        if is_streamed:
            async with client.messages.stream(**asked) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await client.messages.create(**asked)
        song.append(f"{name} ({reply.id}): {reply.content[-1].text}")


async def main():
    client = AsyncAnthropic()
    await asyncio.gather(singer(client, "ada", True), singer(client, "bo", False))
    print(*song, sep="\n")


asyncio.run(main())
