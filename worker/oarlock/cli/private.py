"""A server with one caller: `oarlock.serve`, and the settings of the commands that start their own."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from oarlock.client import Client
from oarlock.core.errors import StartupError
from oarlock.core.settings import LOOPBACK, Settings

_FOR_OTHER_HOSTS = {"host": LOOPBACK, **dict.fromkeys(["api_key_file", "tls_cert", "tls_key", "tls_client_ca"])}
_STOP_SECONDS = 30


class Started(msgspec.Struct):
    """The one line that the server's process answers with."""

    address: str = ""
    error: str = ""


def private_settings(settings: Settings) -> tuple[Settings, str]:
    """With its key. Whatever the environment says of the machine's usual server does not apply."""
    key = secrets.token_hex()
    unused = dict.fromkeys(["openai_port", "metrics_port", "metrics_key_file"])
    return replace(settings, api_key=(key,), **unused, **_FOR_OTHER_HOSTS), key


@contextmanager
def serve(model: str | os.PathLike[str], **settings: Any) -> Iterator[Client]:
    """Serves the model from a child process, on loopback and behind a key, until the block or this process ends.

    `settings` are the flags of `oarlock serve`, with underscores. Raises StartupError if it cannot start.
    """
    if unknown := settings.keys() - {*Settings.__struct_fields__} | settings.keys() & _FOR_OTHER_HOSTS:
        raise TypeError(f"a private server has no setting named {', '.join(sorted(unknown))}")
    given = {"model": model, "port": 0, "drain_seconds": 0} | settings
    try:
        chosen = msgspec.convert(msgspec.to_builtins(given, enc_hook=os.fspath), Settings)
    except msgspec.ValidationError as error:
        raise StartupError(str(error)) from None
    key = secrets.token_hex()
    line = msgspec.json.encode(replace(chosen, api_key=(key, *chosen.api_key))) + b"\n"
    command = [sys.executable, "-P", "-m", "oarlock.cli.private_process"]
    # In a session of its own, so that Ctrl-C in a shell or a notebook stops the call and not the model.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdin and process.stdout
        try:
            process.stdin.write(line)
            process.stdin.flush()
            started = msgspec.json.decode(process.stdout.readline() or b"{}", type=Started)
            if not started.address:
                raise StartupError(started.error or f"the server ended with status {process.wait()}; see stderr")
            with Client(started.address, api_key=key) as client:
                yield client
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
