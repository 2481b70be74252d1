"""What can be imitated here of Windows and macOS."""

import os
import subprocess
import sys

import pytest

import simledger


def piped_in_cp1252(*arguments):
    command = [sys.executable, "-m", "simledger", *arguments]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.decode("utf-8")


def test_output_is_utf8_whatever_the_code_page():
    assert "λ" in piped_in_cp1252("sql", "SELECT chr(955)")
    assert "decoder" in piped_in_cp1252("scenarios", "latent")


def test_csv_has_no_blank_lines_where_stdout_translates_line_ends():
    windows = "import sys; sys.stdout.reconfigure(newline='\\r\\n'); import simledger.cli as c"
    command = [sys.executable, "-c", f"{windows}; c.main()", "sql", "SELECT 1 AS n"]
    done = subprocess.run([*command, "--format", "csv"], capture_output=True, check=True)
    assert done.stdout == b"n\r\n1\r\n"


def test_no_file_is_read_or_written_in_the_systems_own_encoding(auction_file):
    strict = [sys.executable, "-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    work = (
        "import simledger as s; run = s.record('auction.py', name='a'); s.replay(run); "
        "s.report(run); s.sql('FROM calls', runs=[s.pack(s.fork(run))]); "
        "s.sweep({'scenario': 'auction.py', 'seeds': [1]}, name='s', workers=1); s.pack('s')"
    )
    done = subprocess.run([*strict, "-c", work], capture_output=True, text=True, check=True)
    ours = [line for line in done.stderr.splitlines() if "simledger" in line.partition(":")[0]]
    assert ours == []


@pytest.mark.parametrize("name", ["CON", "nul.txt", "Com1", "a:b", "a?", "dot."])
def test_a_name_that_windows_forbids_is_refused(auction_file, name):
    with pytest.raises(simledger.BadInput, match="cannot name a run"):
        simledger.record(auction_file, name=name)


def test_two_runs_cannot_differ_only_by_case(auction_file):
    simledger.record(auction_file, name="base")
    with pytest.raises(simledger.BadInput, match="only by letter case"):
        simledger.record(auction_file, name="Base")


def test_a_studys_cells_differ_by_more_than_case():
    from pydantic import BaseModel

    class Config(BaseModel):
        word: str = ""

    @simledger.scenario
    async def echo(run, config: Config):
        return {"length": len(config.word)}

    design = {"scenario": echo, "seeds": [1], "grid": {"word": ["a", "A", "a:", "a?"]}}
    study = simledger.sweep(design, name="s", workers=1)
    names = {cell.run.casefold() for cell in study.cells}
    assert len(names) == 4 and not set("".join(names)) & set('<>:"/\\|?*')
