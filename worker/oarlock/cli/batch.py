import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from tqdm import tqdm

from oarlock.cli.flags import add_settings, read_settings
from oarlock.cli.logs import start_logging
from oarlock.cli.private import private_settings
from oarlock.core.errors import StartupError
from oarlock.frontends.batch.files import open_results, read_lines
from oarlock.frontends.batch.run import run_batch
from oarlock.frontends.driver import Driver
from oarlock.launch.server import run_server
from oarlock.serving.access import Credentials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.set_defaults(port=0)
    parser.add_argument("input", metavar="IN", type=Path, help="an OpenAI batch file: one JSON request a line")
    parser.add_argument("output", metavar="OUT", type=Path, help="for the results; lines that it has are not run again")


def run(args: argparse.Namespace) -> int:
    settings, key = private_settings(read_settings(args))
    start_logging(settings.log_format)
    lines = read_lines(args.input, settings.model)

    async def work(driver: Driver) -> None:
        if not driver.service.model.encoder:
            raise StartupError(f"a batch needs a tokenizer, and {settings.model} has none")
        tokens = 0

        def count(output_tokens: int) -> None:
            nonlocal tokens
            tokens += output_tokens
            bar.set_postfix_str(f"{tokens / max(bar.format_dict['elapsed'], 1e-3):,.0f} tokens/s", refresh=False)
            bar.update()

        with tqdm(desc="Requests", total=len(lines), initial=len(lines) - len(left), unit="line") as bar:
            await run_batch(driver.service, Credentials("batch", key), left, results, count)

    with open_results(args.output, lines) as results:
        try:
            if left := [line for line in lines if line.id not in results.statuses]:
                with redirect_stdout(sys.stderr):  # Ray prints its workers' output.
                    run_server(settings, work)
        finally:
            done, errors = len(results.statuses), sum(status != 200 for status in results.statuses.values())
            rest = "" if done == len(lines) else "; the same command runs the rest"
            if done:
                print(f"{done} of {len(lines)} lines are in {args.output}, {errors} with errors{rest}", file=sys.stderr)
    return int(done < len(lines))
