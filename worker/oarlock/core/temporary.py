"""The folder for a server's temporary files, and what to say when it is full."""

import os
from pathlib import Path

from oarlock.core.errors import StartupError

_LONGEST_PATH_BYTES = 20  # Ray's sockets lie under it, and their paths are limited to 107 bytes.
_NEEDED_BYTES, _NEEDED_FILES = 16 << 20, 200  # Ray starts with some 60 files, and logs a few MB.


def temporary_root() -> Path:
    """Not tempfile's choice, which moves on from a full folder, at last to the working one."""
    named = os.environ.get("TMPDIR", "")
    return Path(named if os.path.isabs(named) and len(os.fsencode(named)) <= _LONGEST_PATH_BYTES else "/tmp")


def check_temporary_room(more_bytes: int = 0) -> None:
    root = temporary_root()
    try:
        disk = os.statvfs(root)
    except OSError as error:
        raise StartupError(f"cannot use the temporary folder {root}: {error.strerror}") from error
    free = disk.f_bsize * (disk.f_bavail if os.geteuid() else disk.f_bfree)
    if not os.access(root, os.W_OK):
        problem = "cannot be written to"
    elif disk.f_blocks and free < _NEEDED_BYTES + more_bytes:  # A file system with no limit reports no blocks.
        problem = f"is full: it has {free >> 20} MiB free, and needs {(_NEEDED_BYTES + more_bytes) >> 20}"
    elif disk.f_files and disk.f_favail < _NEEDED_FILES:
        problem = f"is full: it has room for {disk.f_favail} more files"
    else:
        return
    advice = f"TMPDIR may name another, in up to {_LONGEST_PATH_BYTES} characters"
    raise StartupError(f"the temporary folder {root} {problem}; {advice}")
