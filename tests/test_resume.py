"""A run survives being stopped anywhere, and never pays twice."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from crashes import failing_disk

import simledger
from simledger import Event, scenario

LOG = Path("runs/a/events.jsonl")


def bidder(request):
    return f'{{"amount": {request["seed"] % 100}}}'


def repeats(server):
    return sum(n - 1 for n in Counter(request["seed"] for request in server.requests).values())


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def unbroken(serve, auction_file):
    run = simledger.record("auction.py", model="m", base_url=serve(bidder).url, store="clean")
    return run.path.read_bytes()


class Stalling:
    """Never answers its nth request, so the replies after that wait in the journal."""

    def __init__(self, nth):
        self.left, self.release, self.lock = nth, threading.Event(), threading.Lock()

    def __call__(self, request):
        with self.lock:
            self.left -= 1
            stalls = self.left == 0
        if stalls:
            self.release.wait(60)
        return bidder(request)


def arrivals():
    journal = Path("runs/a/journal.jsonl")
    return journal.read_text().count('"arrived"') if journal.exists() else 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_process_resumes_and_repeats_only_the_call_in_flight(cli, serve, unbroken, how):
    server = serve(stalling := Stalling(10))
    flags = f"--model m --base-url {server.url}"
    command = [sys.executable, "-m", "simledger", *f"run auction.py --name a {flags}".split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: arrivals() == 11)
            assert simledger.load("a").status == "running"
            assert "Another process" in cli(f"resume a {flags}", expect=2).err
        finally:
            process.send_signal(how)
        err = process.communicate()[1]
    stalling.release.set()
    if how == signal.SIGINT:
        assert (process.returncode, "Traceback" in err, "simledger resume a" in err) == (
            3,
            False,
            True,
        )
    assert simledger.load("a").status == "stopped"
    before = LOG.read_bytes()
    assert "in flight when it had stopped, and were asked again: 1." in cli(f"resume a {flags}").out
    assert LOG.read_bytes() == unbroken
    assert unbroken.startswith(before)
    assert repeats(server) == 1
    assert not Path("runs/a/journal.jsonl").exists()
    assert len(simledger.load("a").receipts()) == 30


def test_a_torn_log_and_a_torn_journal_are_mended(serve, unbroken):
    server = serve(bidder)
    with pytest.raises(simledger.Stopped):
        simledger.record("auction.py", name="a", model="m", base_url=server.url, max_calls=20)
    LOG.write_bytes(LOG.read_bytes()[:2000])
    with Path("runs/a/journal.jsonl").open("ab") as journal:
        journal.write(b'{"request":"ab')
    simledger.resume("a", base_url=server.url, max_calls=30)
    assert (LOG.read_bytes(), repeats(server)) == (unbroken, 0)


def test_failing_the_nth_write_for_every_n(serve, auction_file):
    server = serve(bidder)
    options = {"config": {"rounds": 2}, "model": "m", "base_url": server.url}
    clean = simledger.record("auction.py", store="clean", **options).path.read_bytes()
    for n in range(1, 1000):
        server.requests.clear()
        shutil.rmtree("runs", ignore_errors=True)
        with failing_disk(n) as disk:
            try:
                simledger.record("auction.py", name="a", **options)
            except simledger.BadInput:
                assert not list(Path("runs").iterdir())
                continue
            except simledger.Stopped as stop:
                assert "No space left" in str(stop)
        assert simledger.resume("a", base_url=server.url).path.read_bytes() == clean
        assert repeats(server) == 0
        if disk.writes < n:
            break
    assert 30 < n < 999


def test_cleanup_code_logs_nothing_when_a_run_stops():
    class Left(Event, tag="room.left"):
        pass

    interrupts = [True]

    @scenario(rules=lambda request: "ok")
    async def tidy(run):
        try:
            await run.chat("one")
            if interrupts and interrupts.pop():
                signal.raise_signal(signal.SIGINT)
            await run.chat("two")
        finally:
            run.emit(Left())

    with pytest.raises(simledger.Stopped, match="interrupted"):
        simledger.record(tidy, name="a")
    with pytest.raises(simledger.Stopped, match="max_calls="):
        simledger.resume("a", max_calls=1)
    assert simledger.resume("a", max_calls=2).head == simledger.record(tidy).head


def test_a_model_function_that_raises_stops_the_run(auction_file):
    answers = ['{"amount": 1}'] * 4

    def mine(request):
        return answers.pop()

    with pytest.raises(simledger.Stopped, match=r"test_resume.py, line \d+. IndexError"):
        simledger.record("auction.py", name="a", model=mine)
    with pytest.raises(simledger.BadInput, match="model="):
        simledger.resume("a")
    answers += ['{"amount": 1}'] * 26
    assert simledger.resume("a", model=mine).status == "finished"


def snapshot(folder="runs"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_resume_refuses_other_code_models_and_endpoints(
    cli, serve, unbroken, auction_file, monkeypatch
):
    local, elsewhere = serve(bidder), serve(bidder)
    monkeypatch.setenv("OPENAI_BASE_URL", elsewhere.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789")
    cli(f"run auction.py --name a --model m --base-url {local.url} --max-calls 5", expect=3)
    Path("changed.py").write_text(auction_file.read_text().replace("Bid.", "Offer."))
    before, resume = snapshot(), "resume a --max-calls 99"
    assert f"--base-url {local.url}" in cli(resume, expect=2).err
    cli(f"{resume} --base-url {elsewhere.url}", expect=2)
    assert "fork" in cli(f"{resume} --base-url {local.url} --model other", expect=2).err
    assert "Offer." in cli(f"{resume} --base-url {local.url} --scenario changed.py", expect=1).err
    assert (snapshot(), elsewhere.requests, len(local.requests)) == (before, [], 5)
    cli(f"{resume} --base-url {elsewhere.url} --switch-endpoint")
    assert (LOG.read_bytes(), len(elsewhere.requests)) == (unbroken, 25)
    assert json.loads(Path("runs/a/run.json").read_text())["endpoint"] == elsewhere.url
    cli("resume a")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_scenario_that_swallows_every_error_still_stops():
    @scenario(rules=lambda request: "ok")
    async def stubborn(run):
        for attempt in count():
            with suppress(BaseException):
                reply = await run.chat(f"Attempt {attempt}.")
                break
        return reply.text

    with pytest.raises(simledger.OverBudget):
        simledger.record(stubborn, name="a", max_calls=0)
    assert simledger.resume("a", max_calls=1).results == {"result": "ok"}


def test_a_missing_library_stops_a_run_and_is_no_result():
    @scenario
    async def importing(run):
        await run.effect(__import__, "not_installed_anywhere")

    with pytest.raises(simledger.Stopped, match="Install it"):
        simledger.record(importing, name="a")
    assert len(simledger.load("a")) == 1
