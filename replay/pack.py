"""Packs: a run or a study as one file.

A run's pack is its log in one zstd frame, so `zstd -d` opens it too. Its costs follow in a frame
that zstd skips. A study's pack is a small store, as a tar file in zstd.
"""

import atexit
import io
import shutil
import struct
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp
from typing import BinaryIO

import msgspec

from simledger.engine.gateway import CHARGED, RECEIPTS, Receipt
from simledger.events.chain import checked_lines
from simledger.events.errors import BadInput, DamagedLog
from simledger.events.index import stamp_of
from simledger.replay.recording import EVENTS, Recording

SUFFIX, STUDY_SUFFIX = ".jsonl.zst", ".tar.zst"
SOURCE_FOLDER = ".source"
READ_ONLY = ".packed"  # marks a store that was unpacked to a scratch folder
MAX_UNPACKED_BYTES = 8 * 2**30
_MAX_FILES = 100_000
_LEVEL = 12
_CHUNK_BYTES = 4096  # small, since a chunk may inflate 30,000 times
_MAGIC = b"\x28\xb5\x2f\xfd"
_SKIPPABLE, _COSTS = b"\x50\x2a\x4d\x18", b"simledger-costs"
_STORE_FILES = (EVENTS, "run.json", RECEIPTS, CHARGED, "study.json")


def kind_of(path: Path) -> str | None:
    """What a pack holds, "run" or "study". None for any other file."""
    with path.open("rb") as file:
        if path.name.endswith(STUDY_SUFFIX):  # unpacking names any damage
            return "study"
        if file.read(len(_MAGIC)) != _MAGIC:
            return None
    import zstandard

    with suppress(zstandard.ZstdError), zstandard.open(path, "rb") as content:
        if content.read(512)[257:262] == b"ustar":
            return "study"
    return "run"


def write_pack(run: Recording, out: Path) -> None:
    import zstandard

    size = run.index.offsets[-1]
    _check_size(size, run.name)
    receipts = shareable_receipts(run)
    with _compressing(out, size) as packed:
        for line in run.lines(range(len(run))):
            packed.write(line)
    if run.knows_its_costs and not run.is_all_local:
        lines = msgspec.json.Encoder().encode_lines(receipts)
        costs = _COSTS + zstandard.ZstdCompressor(_LEVEL, write_checksum=True).compress(lines)
        with out.open("ab") as file:
            file.write(_SKIPPABLE + struct.pack("<I", len(costs)) + costs)


def shareable_receipts(run: Recording) -> list[Receipt]:
    """Without the rest of each provider's body, which can name a host or a file."""
    return [msgspec.structs.replace(each, details={}) for each in run.all_receipts()]


def write_store_pack(files: Iterable[tuple[str, bytes | Recording]], out: Path) -> None:
    import tarfile

    total = 0
    try:
        with _compressing(out, -1) as packed, tarfile.open(fileobj=packed, mode="w|") as archive:
            for name, content in files:
                member = tarfile.TarInfo(name)
                file: BinaryIO
                if isinstance(content, Recording):
                    member.size, file = content.index.offsets[-1], content.path.open("rb")
                else:
                    member.size, file = len(content), io.BytesIO(content)
                with file:
                    _check_size(total := total + member.size, str(out))
                    archive.addfile(member, file)
    except BaseException:
        out.unlink(missing_ok=True)
        raise


def unpacked_store(pack: Path) -> Path:
    """A study's pack as a store in a scratch folder, which lasts as long as this process."""
    return _unpacked_store(pack.absolute(), stamp_of(pack))


class Unpacked(Recording):
    """A run's pack, in a scratch folder that lasts as long as this object and its copies."""

    def __init__(self, pack: Path) -> None:
        self._scratch = _Scratch()
        name = pack.name.removesuffix(".zst").removesuffix(".jsonl")
        super().__init__(self._scratch.path / "run" / EVENTS, name, None)
        self.path.parent.mkdir()
        with _reading(pack):
            self._unpack(pack)
            self._receipts = _costs_in(pack)

    @property
    def knows_its_costs(self) -> bool:
        return self._receipts is not None

    def _stored_receipts(self) -> list[Receipt]:
        return self._receipts or []

    def _unpack(self, pack: Path) -> None:
        """Lines are checked as they come, so a file that only inflates is refused at once."""
        import zstandard

        with pack.open("rb") as file:
            promised = zstandard.frame_content_size(file.read(18))
        _check_size(promised, str(pack))
        with io.BufferedReader(zstandard.open(pack, "rb")) as lines, self.path.open("wb") as log:
            size = 0
            for line, _ in checked_lines(lines, self.name):
                _check_size(size := size + log.write(line), str(pack))
        if size < promised:
            raise DamagedLog(f"{pack} is damaged: it is cut short. Get another copy.")


class _Scratch:
    def __init__(self) -> None:
        self.path = Path(mkdtemp(prefix="simledger-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def _costs_in(pack: Path) -> list[Receipt] | None:
    import mmap

    import zstandard

    with pack.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.rfind(_COSTS)
        if start < 8 or content[start - 8 : start - 4] != _SKIPPABLE:
            return None
        if struct.unpack("<I", content[start - 4 : start])[0] != len(content) - start:
            raise ValueError("it is cut short")
        with zstandard.open(io.BytesIO(content[start + len(_COSTS) :]), "rb") as costs:
            lines = costs.read(MAX_UNPACKED_BYTES // 8)
    return msgspec.json.Decoder(Receipt).decode_lines(lines)


@cache
def _unpacked_store(pack: Path, stamp: object) -> Path:
    """Only plain files with a store's own names are taken, so none can land outside the folder."""
    import tarfile

    import zstandard

    folder, total = Path(mkdtemp(prefix="simledger-")), 0
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with _reading(pack):
        _check_whole(pack)
        with zstandard.open(pack, "rb") as raw, tarfile.open(fileobj=raw, mode="r|") as archive:
            for count, member in enumerate(archive):
                content = archive.extractfile(member) if member.isfile() else None
                if content is None or not _belongs_in_a_store(member.name) or count > _MAX_FILES:
                    raise ValueError(f"it holds {member.name!r}")
                _check_size(total := total + member.size, str(pack))
                path = folder.joinpath(*PurePosixPath(member.name).parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
    (folder / READ_ONLY).touch()
    return folder


def _check_whole(pack: Path) -> None:
    """Read up to the checksum. zstd's own reader takes a file that was cut for one that ended."""
    import zstandard

    frame, size = zstandard.ZstdDecompressor().decompressobj(), 0
    with pack.open("rb") as file:
        while not frame.eof:
            if not (chunk := file.read(_CHUNK_BYTES)):
                raise ValueError("it is cut short")
            _check_size(size := size + len(frame.decompress(chunk)), str(pack))


def _belongs_in_a_store(name: str) -> bool:
    parts = name.split("/")
    is_plain = all(part.strip(". ") and not set(part) & set("\\:\0") for part in parts)
    is_source = parts[0] == SOURCE_FOLDER and name.endswith(".py")
    return is_plain and 2 <= len(parts) <= 3 and (is_source or parts[-1] in _STORE_FILES)


@contextmanager
def _compressing(out: Path, size: int) -> Iterator[BinaryIO]:
    import zstandard

    compressor = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True)
    with compressor.stream_writer(out.open("wb"), size=size) as packed:
        yield packed


@contextmanager
def _reading(pack: Path) -> Iterator[None]:
    import tarfile

    import zstandard

    try:
        yield
    except (zstandard.ZstdError, tarfile.TarError, ValueError, msgspec.DecodeError) as error:
        raise DamagedLog(f"{pack} is damaged ({error}). Get another copy.") from None


def _check_size(size: int, name: str) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise BadInput(f"{name} is over the limit of {MAX_UNPACKED_BYTES >> 30} GiB for a pack.")
