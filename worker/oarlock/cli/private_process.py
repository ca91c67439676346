"""The process behind `oarlock.serve`. Its settings are a line on stdin, and it stops when stdin closes."""

import asyncio
import os
import signal
import sys
import threading
from contextlib import suppress

import msgspec

from oarlock.cli.logs import start_logging
from oarlock.cli.private import Started
from oarlock.core.errors import OarlockError
from oarlock.core.settings import Settings
from oarlock.frontends.driver import Driver
from oarlock.launch.server import run_server


def main() -> None:
    settings = msgspec.json.decode(sys.stdin.readline(), type=Settings)
    # Copies that no rank inherits. Whatever else is printed goes to stderr.
    from_caller, to_caller = os.dup(0), os.dup(1)
    os.dup2(2, 1)
    start_logging(settings.log_format)

    def report(started: Started) -> None:
        os.write(to_caller, msgspec.json.encode(started) + b"\n")

    def stop_with_caller() -> None:
        os.read(from_caller, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    async def announce(driver: Driver) -> None:
        report(Started(driver.address))
        await asyncio.Event().wait()

    threading.Thread(target=stop_with_caller, daemon=True).start()
    try:
        with suppress(KeyboardInterrupt):
            run_server(settings, announce)
    except OarlockError as error:
        report(Started(error=str(error)))


if __name__ == "__main__":
    main()
