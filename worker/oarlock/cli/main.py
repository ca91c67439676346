import argparse
import os
import signal
import sys
from importlib import import_module

from oarlock.cli.logs import flush_log, start_logging
from oarlock.core.errors import OarlockError

# Each module has add_arguments(parser) and run(args) -> int. Only the chosen one is imported.
_COMMANDS = {
    "serve": ("oarlock.cli.serve", "Serve a model over gRPC and HTTP."),
    "generate": ("oarlock.cli.generate", "Start a server, stream one answer and stop."),
    "batch": ("oarlock.cli.batch", "Start a server, run an OpenAI batch file and stop."),
    "chat": ("oarlock.cli.chat", "Chat with a running server, and see its speed."),
    "plan": ("oarlock.cli.plan", "Show the kernels and memory that a model would get, without a GPU."),
    "check": ("oarlock.check.command", "Test this machine's GPUs, their links and both all-reduces."),
    "status": ("oarlock.cli.status", "Show a server's replicas, ranks, memory and load."),
    "host": ("oarlock.cli.host", "Start or join a Ray cluster, and stay in it until stopped."),
    "bench": ("oarlock.bench.command", "Time a model through the gRPC client."),
}
_INTERRUPTED = 130


def main() -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its log only repeats errors that are reported here.
    start_logging("text")
    try:
        usual = signal.signal(signal.SIGINT, signal.SIG_DFL)  # An import can swallow KeyboardInterrupt.
        args = _parse(sys.argv[1:])
        signal.signal(signal.SIGINT, usual)
        return int(args.run(args))
    except ModuleNotFoundError as error:
        message = f"{error.name} is missing. This command needs oarlock[server]: in a checkout, pip install '.[server]'"
    except OarlockError as error:
        message = str(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    flush_log()
    print(f"oarlock: {message}", file=sys.stderr)
    return 1


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("oarlock", description="A multi-GPU inference worker for language models.")
    commands = parser.add_subparsers(required=True)
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:
            module = import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(arguments)
