"""A model server on loopback that only waits. The model's name says for how long."""

import asyncio
import json
import math
import multiprocessing
import random
import socket
from contextlib import contextmanager, suppress

MEDIAN_S = 0.2
CHOICE = {"message": {"role": "assistant", "content": "5"}, "finish_reason": "stop"}
BODY = json.dumps({"choices": [CHOICE], "usage": {"prompt_tokens": 9, "completion_tokens": 1}})
CHUNKS = ({"delta": {"content": "5"}}, {"delta": {}, "finish_reason": "stop"})
FIRST, LAST = (f"data: {json.dumps({'choices': [{'index': 0} | c]})}\n\n" for c in CHUNKS)
LAST += "data: [DONE]\n\n"


def head(kind, length):
    return f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\r\n"


def latency_s(request):
    if request["model"] == "log-normal":  # fixed by the prompt, so that every client waits alike
        return random.Random(str(request["messages"])).lognormvariate(math.log(MEDIAN_S), 1)
    return MEDIAN_S if request["model"] == "steady" else 0


async def answer(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(headers.partition(b"content-length:")[2].split()[0])
            request = json.loads(await reader.readexactly(length))
            if request.get("stream"):
                writer.write((head("text/event-stream", len(FIRST + LAST)) + FIRST).encode())
            await asyncio.sleep(latency_s(request))
            rest = LAST if request.get("stream") else head("application/json", len(BODY)) + BODY
            writer.write(rest.encode())


def serve(listener):
    async def forever():
        await (await asyncio.start_server(answer, sock=listener, backlog=4096)).serve_forever()

    asyncio.run(forever())


@contextmanager
def running():
    """Gives the base URL of a server in a process of its own."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        server = multiprocessing.Process(target=serve, args=[listener], daemon=True)
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.kill()
