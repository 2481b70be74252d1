"""Scenario files: noting which one a run used, and running one to get at its scenarios."""

import os
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from contextvars import ContextVar
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

from simledger.engine import global_random
from simledger.engine.keys import Secrets
from simledger.events.errors import BadInput, SimledgerError
from simledger.replay.folders import Source

MODULE_PREFIX = "simledger_file_"
_SCRIPTS = ("__main__", "__mp_main__")  # the second is a script's name in its worker processes

loading: ContextVar[Path | None] = ContextVar("loading", default=None)


def source_of(function: Callable[..., Any], projections: list[str]) -> Source | None:
    """None for an installed scenario, and for one typed into a notebook."""
    file = function.__globals__.get("__file__")
    if file is None or _is_installed(str(function.__module__)):
        return None
    with suppress(OSError, ValueError):
        path = Path(os.path.relpath(file)).as_posix()
        digest, is_script = sha256(Path(file).read_bytes()), function.__module__ in _SCRIPTS
        return Source(path, digest.hexdigest(), is_script, tuple(projections))
    return None


def trusted_file(source: Source, run_folder: Path) -> Path | None:
    """The noted file, only if it lies under the current folder and is byte for byte the same.

    Not if it lies in the store: it could have come with the run, and so could its hash.
    """
    here, run_folder = Path.cwd().resolve(), run_folder.resolve()
    store = run_folder if here.is_relative_to(run_folder.parent) else run_folder.parent
    with suppress(OSError, ValueError):
        path = Path(source.path).resolve()
        is_near = path.is_relative_to(here) and not path.is_relative_to(store)
        if is_near and path.suffix == ".py" and path.is_file():
            return path if sha256(path.read_bytes()).hexdigest() == source.sha256 else None
    return None


def is_script(source: Source, path: Path) -> bool:
    """Format 1 did not note it, so there any file that may start a run when loaded counts."""
    if source.is_script is not None:
        return source.is_script
    text = path.read_bytes()
    return b"__main__" not in text and bool(re.search(rb"\b(record|sweep|fork|resume)\(", text))


def run_file(path: Path) -> ModuleType:
    """Run a Python file as a module. From its source each time, as cached bytecode can be stale."""
    try:
        code = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    module = ModuleType(MODULE_PREFIX + sha256(code).hexdigest()[:12])
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)  # for the files beside it
    global_random.install()  # first, so that the file's own imports get the wrapped functions
    token = loading.set(path)
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(code, module.__file__, "exec", dont_inherit=True), vars(module))
    except SimledgerError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == module.__file__]
        what = Secrets().describe(error)
        raise BadInput(f"{path} cannot be loaded{''.join(lines[-1:])}. {what}") from None
    finally:
        loading.reset(token)
    return module


def refuse_while_loading() -> None:
    if path := loading.get():
        raise BadInput(
            f"{path} starts a run as soon as it is loaded, which would pay for it again. "
            'Put that call under `if __name__ == "__main__":`.'
        )


def _is_installed(module: str) -> bool:
    if module.startswith("simledger.scenarios."):
        return True
    if module in _SCRIPTS or module.startswith(MODULE_PREFIX):
        return False
    from importlib.metadata import entry_points

    packages = {
        point.module.partition(".")[0] for point in entry_points(group="simledger.scenarios")
    }
    return module.partition(".")[0] in packages - {"simledger"}
