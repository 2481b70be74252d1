"""The program that `program.jsonl.zst` recorded."""

import json
import os
from urllib.request import ProxyHandler, Request, build_opener

said = "Good morning."
for is_streamed in (False, True):
    body = {
        "model": "small",
        "messages": [{"role": "user", "content": said}],
        "stream": is_streamed,
    }
    key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    with build_opener(ProxyHandler({})).open(Request(url, json.dumps(body).encode(), key)) as reply:
        said = reply.read().decode()[:200]
