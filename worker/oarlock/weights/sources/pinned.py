"""Keeps a checkpoint as it was at start-up, so that a server serves one model for its whole life.

Every process reads from a *pinned folder*, which has copies of the small files and links to the weights. On the
driver's host the links lead to files that the driver holds open, and so outlast a rename or a deletion. Another host
makes a folder of its own, from files that must have the driver's digests.
"""

import fcntl
import hashlib
import json
import os
import random
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from oarlock.core.errors import CheckpointError, OarlockError
from oarlock.core.files import read_json
from oarlock.core.temporary import check_temporary_room, temporary_root
from oarlock.weights.sources.locate import small_files
from oarlock.weights.sources.shards import weight_files

_STAMPS = ".stamps.json"  # Each weight file's path, time of modification and digest, when this host first saw it.
_SAMPLED_TENSORS, _SAMPLE_BYTES = 1024, 1024  # Of each weight file.
_LONGEST_HEADER_BYTES = 100_000_000  # As in safetensors.


@dataclass(frozen=True, slots=True)
class Manifest:
    source: Path
    folder: Path  # Pinned, on the driver's host.
    small_files: dict[str, str]  # Digests by name, as is the next.
    weights: dict[str, str]


class Pin:
    """The driver's pinned folder. It lasts as long as this object does."""

    def __init__(self, source: Path, scratch: Path | None = None) -> None:
        check_temporary_room()
        self.folder = Path(tempfile.mkdtemp(prefix="oarlock-model-", dir=scratch or temporary_root()))
        held = ExitStack()
        weakref.finalize(self, held.close)
        held.callback(shutil.rmtree, self.folder, ignore_errors=True)
        held.callback(os.close, lock := os.open(self.folder, os.O_RDONLY))
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH)  # systemd's cleaning of old temporary files then passes it by.
        descriptors = Path("/proc/self").resolve() / "fd"
        with _reading():
            links = {
                str(path.relative_to(source)): descriptors / str(held.enter_context(path.open("rb")).fileno())
                for path in weight_files(source)
                if path.is_file()
            }
            self.manifest = _fill(self.folder, source, links)


def find_pinned(manifest: Manifest, scratch: Path) -> Path:
    """The folder that a rank on this host reads from. Away from the driver it is made in `scratch`, once."""
    folder = manifest.folder
    if not all(os.access(folder / name, os.R_OK) for name in (_STAMPS, *manifest.weights)):
        folder = scratch / folder.name
        if not folder.exists():
            _copy_on_this_host(manifest, folder)
        if folder.stat().st_uid != os.geteuid():
            raise CheckpointError(f"{folder} belongs to another user")
    check_unchanged(folder)
    return folder


def check_unchanged(folder: Path) -> None:
    """Whether the weights behind a pinned folder's links are still the same. Ask before and after reading them."""
    for name, (path, *stamp) in read_json(folder / _STAMPS).items():
        with suppress(OSError):
            if _stamp(folder / name) == stamp:
                continue
        raise CheckpointError(f"{path} has changed since the server started; restart the server to serve it as it is")


@contextmanager
def naming_source(folder: Path, source: Path) -> Iterator[None]:
    """Errors name the user's folder, and not the pinned one."""
    try:
        yield
    except OarlockError as error:
        error.args = (str(error).replace(str(folder), str(source)),)
        raise


def _copy_on_this_host(manifest: Manifest, folder: Path) -> None:
    check_temporary_room()
    source = manifest.source
    with tempfile.TemporaryDirectory(prefix="oarlock-", dir=folder.parent, ignore_cleanup_errors=True) as partial:
        with _reading():
            own = _fill(Path(partial), source, {name: source / name for name in manifest.weights})
        ours, theirs = own.small_files | own.weights, manifest.small_files | manifest.weights
        if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            host = os.uname().nodename
            raise CheckpointError(f"{source / differing[0]} on {host} is not the file that the server started with")
        with suppress(OSError):  # Another rank was first.
            os.rename(partial, folder)


def _fill(folder: Path, source: Path, links: dict[str, Path]) -> Manifest:
    contents = {str(path.relative_to(source)): path.read_bytes() for path in small_files(source)}
    check_temporary_room(2 * sum(map(len, contents.values())))  # Reading the tokenizer copies it once more.
    for name in contents | links:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    for name, target in links.items():
        (folder / name).symlink_to(target)
    stamps = {name: [str(source / name), *_stamp(target)] for name, target in links.items()}
    (folder / _STAMPS).write_text(json.dumps(stamps))
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    return Manifest(source, folder, digests, {name: stamp[-1] for name, stamp in stamps.items()})


def _stamp(path: Path) -> list[str]:
    """The file's time of modification, and a digest of its size, its header and the middle of each tensor."""
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        header = file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER_BYTES))
        digest = hashlib.sha256(b"%d %b" % (status.st_size, header))
        with suppress(ValueError, TypeError, AttributeError, OverflowError):  # Loading explains a damaged header.
            spans = [tensor["data_offsets"] for tensor in json.loads(header).values() if "data_offsets" in tensor]
            for start, end in sorted(random.Random(0).sample(spans, min(len(spans), _SAMPLED_TENSORS))):
                offset = 8 + len(header) + max(start, (start + end - _SAMPLE_BYTES) // 2)
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return [str(status.st_mtime_ns), digest.hexdigest()]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or 'the checkpoint'}: {error.strerror}") from error
