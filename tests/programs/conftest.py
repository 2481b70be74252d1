import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

# A client in the standard library alone, which starts much faster than an SDK.
CLIENT = """
import json, os, sys
from http.client import HTTPConnection

def send(path, content, key=None, timeout=None):
    address = os.environ["OPENAI_BASE_URL"].split("/")[2]
    connection = HTTPConnection(address, timeout=timeout)
    key = os.environ["OPENAI_API_KEY"] if key is None else key
    content = content if isinstance(content, str) else json.dumps(content)
    connection.request("POST", f"/v1/{path}", content.encode(), {"Authorization": f"Bearer {key}"})
    return connection.getresponse()

def chat(prompt, key=None, timeout=None, **params):
    body = {"model": "small", "messages": [{"role": "user", "content": prompt}], **params}
    return send("chat/completions", body, key, timeout)

def ask(prompt, **params):
    return json.load(chat(prompt, **params))["choices"][0]["message"]["content"]
"""


@pytest.fixture
def program():
    """Write a program that has `send`, `chat` and `ask`, and give its command."""

    def write(code, name="town.py"):
        Path(name).write_text(CLIENT + dedent(code), "utf-8")
        return [sys.executable, name]

    return write


@pytest.fixture
def chain(program):
    """Four calls, each of which holds the reply before it."""
    return program("""
        said = "start"
        for turn in range(4):
            said = ask(f"{turn} after {said}")
            print(said, flush=True)
    """)


@pytest.fixture
def counting(serve):
    """Replies r1, r2 and so on, so a call that is bought twice shows."""
    numbers = count(1)
    return serve(lambda request: f"r{next(numbers)}")


@pytest.fixture
def ends():
    """Whether a process ends. One that has been killed takes a moment to go."""

    def wait(pid):
        with suppress(psutil.NoSuchProcess):
            for _ in range(2000):
                if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                    break
                time.sleep(0.01)
            else:
                return False
        return True

    return wait


@pytest.fixture
def printed(capfd):
    """The lines that programs have printed since it was last called."""
    return lambda: capfd.readouterr().out.splitlines()
