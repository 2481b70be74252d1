"""A program that sends the requests which a test lists, and notes what comes back."""

import json
import sys
from pathlib import Path

import simledger

SOURCE = """
import json, os
from http.client import HTTPConnection

replies = []
for path, body, headers in json.load(open("requests.json")):
    connection = HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    if body.get("previous_response_id") == "the last":
        body["previous_response_id"] = json.loads(replies[-1])["id"]
    body = {name: value for name, value in body.items() if (name, value) != ("model", None)}
    headers["Authorization"] = "Bearer " + os.environ["OPENAI_API_KEY"]
    connection.request("POST", f"/v1/{path}", json.dumps(body), headers)
    replies.append(connection.getresponse().read().decode())
json.dump(replies, open("replies.json", "w"))
"""
COMMAND = [sys.executable, "sending.py"]


def record_requests(requests, server, headers=None, **options):
    """Gives the run, and the bodies that the program got."""
    listed = [(path, {"model": "small"} | body, headers or {}) for path, body in requests]
    Path("requests.json").write_text(json.dumps(listed))
    Path("sending.py").write_text(SOURCE)
    run = simledger.exec(COMMAND, base_url=server and server.url, **options)
    return run, json.loads(Path("replies.json").read_text())
