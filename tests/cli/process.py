"""The oarlock command as a child process."""

import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

COMMAND = [sys.executable, "-m", "oarlock"]


def oarlock(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def on_own_disk(folder, options="rw"):
    """The start of a command whose TMPDIR is `folder`, as a file system that no other process sees."""
    mount = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o {options} none {folder} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a file system; that takes root")
    return [*mount, "env", f"TMPDIR={folder}"]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def serving(folder, *flags):
    """Yields the process, its address and every process that it has started."""
    command = [*COMMAND, "serve", str(folder), "--port=0", "--device=cpu", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        children = []
        try:
            line = server.stdout.readline()
            assert line, server.stderr.read()
            children = psutil.Process(server.pid).children(recursive=True)
            yield server, line.split()[-1], children
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(15)
            server.kill()
            for child in filter(is_running, children):
                child.kill()
