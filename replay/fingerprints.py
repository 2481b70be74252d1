"""A digest of the user's code that a function can reach, so that a fork can tell when it changed.

It follows names to functions, classes and constants, and stops at installed libraries.
"""

import dis
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

PYTHON = sys.implementation.cache_tag  # bytecode compares only within one version

_CONSTANT = (str, bytes, int, float, type(None))


def fingerprint(function: object) -> str:
    digest, seen, waiting = sha256(), dict[int, object](), [function]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _CONSTANT):
            digest.update(ascii(value).encode())
        elif id(value) not in seen:
            seen[id(value)] = value  # held, so that its id is not used again
            waiting.extend(_parts_of(value))
    return f"{PYTHON}:{digest.hexdigest()[:32]}"


def differ(old: str | None, new: str | None) -> bool:
    """Whether two fingerprints are known to be of different code."""
    return bool(old and new and old.startswith(f"{PYTHON}:") and old != new)


def _parts_of(value: Any) -> Iterator[object]:
    if isinstance(value, tuple):
        yield from value
    elif isinstance(value, frozenset):
        yield from sorted(item for item in value if isinstance(item, str))
    elif isinstance(value, dict | list):  # their data may be a tally that grows as the run goes
        yield from filter(callable, value.values() if isinstance(value, dict) else value)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, partial):
        yield from (value.func, value.args, tuple(value.keywords.items()))
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType | type) and is_library(value.__module__):
        yield value.__qualname__
    elif isinstance(value, FunctionType):
        yield from (value.__code__, value.__defaults__, *_named_by(value))
    elif isinstance(value, type):
        yield from (member for member in vars(value).values() if isinstance(member, FunctionType))
    elif not isinstance(value, ModuleType):
        yield getattr(value, "__wrapped__", type(value))


def _named_by(function: FunctionType) -> Iterator[object]:
    """What its globals and closure hold, but for names that it assigns: those are its state."""
    steps = list(_instructions(function.__code__))
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    names = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
    scope = {name: function.__globals__.get(name) for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not bound yet
            scope[name] = cell.cell_contents
    for name, value in scope.items():
        if isinstance(value, ModuleType) and not is_library(value.__name__):
            yield from map(vars(value).get, names)
        elif name not in assigned:
            yield value


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@cache
def is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package == "simledger" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
