"""Ways to break a run halfway."""

import errno
import io
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import simledger


@contextmanager
def failing_disk(nth):
    """The nth write gets half its bytes out, and then finds the disk full. Buffers are tiny."""
    disk, real_open = SimpleNamespace(writes=0, full_for=None), Path.open

    class File(io.FileIO):
        def write(self, data):
            if disk.full_for is self:
                disk.full_for = None
                raise OSError(errno.ENOSPC, "No space left on device")
            disk.writes += 1
            if disk.writes == nth:
                disk.full_for = self
                data = bytes(data)[: max(1, len(data) // 2)]
            return super().write(data)

    def open_file(path, mode="r", buffering=-1, *more, **options):
        if mode not in ("wb", "ab"):
            return real_open(path, mode, buffering, *more, **options)
        return io.BufferedWriter(File(path, mode), 64) if buffering else File(path, mode)

    with patch.object(Path, "open", open_file):
        yield disk


def record_or_resume(scenario, config, options, process_id):
    """Start or continue the run `a`, in a process that tells the test how to kill it."""
    process_id.value = os.getpid()
    if Path("runs/a").exists():
        simledger.resume("a", **{name: options[name] for name in options.keys() - {"order"}})
    else:
        simledger.record(scenario, name="a", config=config, **options)
