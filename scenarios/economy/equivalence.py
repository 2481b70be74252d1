"""math-verify, in a process of its own: its time limits use signals, which need a main thread.

Run as a script, this file is that process. It answers each line of JSON with another.
"""

import atexit
import json
import logging
import re
import subprocess
import sys
import threading
from functools import cache

TIMEOUT_S = 5
_KILL_AFTER_S = 60  # a signal cannot interrupt one long operation on big integers

_one_at_a_time = threading.Lock()


def equivalent(reference: str, answer: str, is_marked: bool) -> bool:
    """Whether two pieces of mathematics are equal. Raises if that cannot be settled in time."""
    with _one_at_a_time:
        if _worker().poll() is not None:
            _worker.cache_clear()
        worker = _worker()
        assert worker.stdin and worker.stdout
        deadline = threading.Timer(_KILL_AFTER_S, worker.kill)
        deadline.daemon = True
        deadline.start()
        try:
            print(json.dumps([reference, answer, is_marked, TIMEOUT_S]), file=worker.stdin)
            line = worker.stdout.readline()
        finally:
            deadline.cancel()
        if not line:
            _stop(worker)
    verdict = json.loads(line) if line else "the checker stopped"
    if not isinstance(verdict, bool):
        raise RuntimeError(verdict)
    return verdict


@cache
def _worker() -> "subprocess.Popen[str]":
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        start_new_session=True,  # or Ctrl-C would kill it, and log a failure that is none
    )
    atexit.register(_stop, worker)
    return worker


def _stop(worker: "subprocess.Popen[str]") -> None:
    with worker:
        worker.kill()


def _compare(reference: str, answer: str, is_marked: bool, timeout_s: int) -> bool:
    from math_verify import parse, verify
    from sympy import Number

    def read(text: str) -> list[object]:
        found: list[object] = parse(text, parsing_timeout=timeout_s, raise_on_error=True)
        return found

    # Bare LaTeX is only found inside delimiters. Prose, such as "18 eggs", is read as it stands.
    is_prose = re.search(r"(?<!\\)\$|\\[(\[]|(?:^|\s)[A-Za-z]{3,}\b", answer)
    wanted = read(f"\\boxed{{{reference.strip('$')}}}")
    given = read(answer) if is_prose or not is_marked else []
    if is_marked and not given:
        given = read(f"\\boxed{{{answer.removesuffix('.')}}}")
    if not wanted:
        raise ValueError("the reference cannot be read")
    # The library rounds to six decimals, at which all small numbers are equal.
    is_small = isinstance(wanted[0], Number) and 0 < abs(wanted[0]) < 1e-3
    options = {"float_rounding": 30} if is_small else {}
    return bool(verify(wanted, given, timeout_seconds=timeout_s, raise_on_error=True, **options))


def _serve() -> None:
    from math_verify.errors import TimeoutException

    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        try:
            verdict: bool | str = _compare(*json.loads(line))
        except TimeoutException:
            verdict = "the check timed out"
        except Exception as error:
            verdict = f"the check failed with {type(error).__name__}"
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
