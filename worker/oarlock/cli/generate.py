import argparse
import sys
from contextlib import redirect_stdout, suppress

import grpc

from oarlock.cli.flags import add_settings, read_settings
from oarlock.cli.logs import start_logging
from oarlock.cli.printer import Printer
from oarlock.cli.private import private_settings
from oarlock.cli.sampling import add_sampling, read_sampling
from oarlock.client import AsyncClient, InvalidRequest
from oarlock.core.errors import OarlockError
from oarlock.frontends.driver import Driver
from oarlock.launch.server import run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.set_defaults(port=0, max_streams=1, drain_seconds=0.0)
    parser.add_argument("prompt", metavar="PROMPT", help="a user's message, where the model has a chat template")
    parser.add_argument("--raw", action="store_true", help="continue PROMPT as it is, without the chat template")
    add_sampling(parser)


def run(args: argparse.Namespace) -> int:
    options = read_sampling(args)
    stdout, (settings, key) = sys.stdout, private_settings(read_settings(args))
    start_logging(settings.log_format)

    async def answer(driver: Driver) -> None:
        printer = Printer(stdout, plain=not stdout.isatty())
        async with AsyncClient(driver.address, api_key=key) as client:
            if chat := (await client.model_info()).has_chat_template and not args.raw:
                options["messages"] = [{"role": "user", "content": args.prompt}]
            async for chunk in client.stream(None if chat else args.prompt, **options):
                printer.show(chunk)
        printer.end()

    try:
        with suppress(BrokenPipeError), redirect_stdout(sys.stderr):  # Ray prints its workers' output.
            run_server(settings, answer)
    except (grpc.aio.AioRpcError, InvalidRequest) as error:
        raise OarlockError(error.details()) from error
    return 0
