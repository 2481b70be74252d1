"""Keys, the token, the exit status and the processes that a program starts."""

import os
import sys
from pathlib import Path

import psutil
import pytest

import simledger
from simledger import BadInput, ScenarioFailed

KEY = "far-0123456789abcdefghij"


def test_the_endpoint_answers_only_this_runs_token(program, counting, capfd):
    command = program("""
        print(*(chat("a", key=key).status for key in ("", "EMPTY", sys.argv[1])), ask("a"))
        print(send("simledger/result", {"score": 1}, key="EMPTY").status)
        print(os.environ["OPENAI_API_KEY"])
    """)
    command.insert(1, "-I")  # without the hook, which vouches for the program whatever its key
    simledger.exec([*command, "x"], base_url=counting.url)
    earlier_token = capfd.readouterr().out.split()[-1]
    run = simledger.exec([*command, earlier_token], base_url=counting.url)
    out, err = capfd.readouterr()
    assert out.splitlines()[:2] == ["401 401 401 r2", "401"]
    assert err.count("OPENAI_API_KEY") == 1
    assert (run.results, len(counting.requests)) == ({}, 2)


@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "FAR_KEY"])
def test_the_real_key_goes_only_to_the_provider(variable, program, counting, printed, monkeypatch):
    monkeypatch.setenv(variable, KEY)
    monkeypatch.setenv("A_COPY", f"Bearer {KEY}")
    command = program(
        f"print({KEY[::-1]!r}[::-1] in str(os.environ)); ask('a', key=os.environ['{variable}'])"
    )
    run = simledger.exec(command, base_url=counting.url, api_key_env=variable)
    assert counting.seen_headers[0]["authorization"] == f"Bearer {KEY}"
    simledger.replay(run, command=command)
    assert printed() == ["False", "False"]
    assert not any(KEY.encode() in f.read_bytes() for f in Path("runs").rglob("*") if f.is_file())
    monkeypatch.delenv(variable)
    monkeypatch.delenv("A_COPY")
    simledger.replay(run, command=command)


def test_a_placeholder_key_changes_no_other_variable(program, counting, printed, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "lm-studio")
    monkeypatch.setenv("TOOLS", "/opt/lm-studio/bin")
    simledger.exec(program("print(os.environ['TOOLS']); ask('a')"), base_url=counting.url)
    assert printed() == ["/opt/lm-studio/bin"]


def test_each_sdks_call_goes_where_that_sdk_would_send_it(program, serve, monkeypatch):
    from fake_apis import any_api

    openai, anthropic = serve(any_api), serve(any_api)
    monkeypatch.setenv("OPENAI_BASE_URL", openai.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", anthropic.url.removesuffix("/v1"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY[::-1])
    simledger.exec(program("ask('a'); send('messages', {'model': 'c', 'messages': []}).read()"))
    assert [h["authorization"] for h in openai.seen_headers] == [f"Bearer {KEY}"]
    assert [h["x-api-key"] for h in anthropic.seen_headers] == [KEY[::-1]]
    assert KEY not in str(anthropic.seen_headers)


def test_a_log_never_supplies_the_command(program, counting):
    run = simledger.exec(program("open('ran', 'w'); ask('a')"), base_url=counting.url)
    Path("ran").unlink()
    for again in (simledger.replay, simledger.fork):
        with pytest.raises(BadInput, match="never supplies a command"):
            again(run)
    assert simledger.verify(run).ok
    assert not Path("ran").exists()


def test_a_program_that_goes_round_the_endpoint_is_told_how_to_use_it(program, counting, capfd):
    with pytest.raises(BadInput, match=r"no call.*OPENAI_BASE_URL"):
        simledger.exec(program("pass"), base_url=counting.url, name="a")
    with pytest.raises(ScenarioFailed):
        simledger.exec(program("sys.exit(5)"), base_url=counting.url, name="b")
    assert "OPENAI_BASE_URL" in capfd.readouterr().err


def test_a_command_that_cannot_run_is_bad_input_and_takes_no_name(chain, counting):
    for command in (["./missing"], "python town.py", []):
        with pytest.raises(BadInput):
            simledger.exec(command, base_url=counting.url, name="town")
    assert simledger.exec(chain, base_url=counting.url, name="town").ending == "finished"


def test_the_status_and_stdout_are_the_programs(program, counting, cli):
    done = cli(f"exec --base-url {counting.url} --", *program("ask('a'); sys.exit(42)"), expect=42)
    assert done.out == ""
    done = cli(f"exec --name b --seed 77 --base-url {counting.url} --", *program("ask('a')"))
    assert (done.out, "77" in done.err) == ("", True)
    assert cli("replay b --", sys.executable, "town.py").out == ""


def test_no_process_outlives_the_run(program, counting, printed, ends):
    command = program("""
        import subprocess
        print(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
        ask("a")
    """)
    before = psutil.Process(os.getpid()).children()
    simledger.exec(command, base_url=counting.url)
    assert ends(int(printed()[0]))
    assert psutil.Process(os.getpid()).children() == before
