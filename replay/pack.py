"""A pack is a log in one zstd frame, so `zstd -d` opens it too."""

import io
import shutil
import weakref
from pathlib import Path
from tempfile import mkdtemp

from simledger.events.chain import checked_lines
from simledger.events.errors import BadInput, DamagedLog
from simledger.replay.recording import EVENTS, Recording

SUFFIX = ".jsonl.zst"
MAGIC = b"\x28\xb5\x2f\xfd"
MAX_UNPACKED_BYTES = 8 * 2**30
_LEVEL = 12


def write_pack(run: Recording, out: Path) -> None:
    import zstandard

    size = run.index.offsets[-1]
    if size > MAX_UNPACKED_BYTES:
        raise BadInput(
            f"{run.name} is over the limit of {MAX_UNPACKED_BYTES >> 30} GiB for a pack."
        )
    compressor = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True)
    with compressor.stream_writer(out.open("wb"), size=size) as packed:
        for line in run.lines(range(len(run))):
            packed.write(line)


class Unpacked(Recording):
    """A pack, unpacked to a scratch folder that lasts as long as this object and its copies."""

    def __init__(self, pack: Path) -> None:
        self._scratch = _Scratch()
        name = pack.name.removesuffix(".zst").removesuffix(".jsonl")
        super().__init__(self._scratch.path / EVENTS, name, None)
        self._unpack(pack)

    def _unpack(self, pack: Path) -> None:
        """Lines are checked as they come, so a file that only inflates is refused at once."""
        import zstandard

        too_big = BadInput(f"{pack} unpacks past the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
        try:
            with pack.open("rb") as file:
                promised = zstandard.frame_content_size(file.read(18))
            if promised > MAX_UNPACKED_BYTES:
                raise too_big
            with (
                io.BufferedReader(zstandard.open(pack, "rb")) as lines,
                self.path.open("wb") as log,
            ):
                size = 0
                for line, _ in checked_lines(lines, self.name):
                    if (size := size + log.write(line)) > MAX_UNPACKED_BYTES:
                        raise too_big
        except zstandard.ZstdError as error:
            raise DamagedLog(f"{pack} is damaged ({error}). Get another copy.") from None
        if size < promised:
            raise DamagedLog(f"{pack} is damaged: it is cut short. Get another copy.")


class _Scratch:
    def __init__(self) -> None:
        self.path = Path(mkdtemp(prefix="simledger-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
