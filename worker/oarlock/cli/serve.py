import argparse
import asyncio
import sys
from contextlib import redirect_stdout, suppress

from oarlock.cli.flags import add_settings, read_settings
from oarlock.cli.logs import start_logging
from oarlock.frontends.driver import Driver
from oarlock.launch.server import run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    settings, stdout = read_settings(args), sys.stdout
    start_logging(settings.log_format)

    async def announce(driver: Driver) -> None:
        print(f"Serving {settings.served_model_name or settings.model} on {driver.address}", file=stdout, flush=True)
        await asyncio.Event().wait()

    with suppress(KeyboardInterrupt), redirect_stdout(sys.stderr):  # Ray prints its workers' output.
        run_server(settings, announce)
    return 0
