import argparse
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress

import grpc

from oarlock.cli.connect import add_connection, connect
from oarlock.cli.sampling import add_sampling, read_sampling
from oarlock.client import Client
from oarlock.client.requests import GenerateOptions
from oarlock.core.errors import OarlockError

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's text must not command the terminal.
_PASSING = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection(parser)
    add_sampling(parser)
    parser.add_argument("--system", help="a system message to begin with")
    parser.add_argument("--adapter", help="the name of a loaded LoRA adapter")


def run(args: argparse.Namespace) -> int:
    opening = [{"role": "system", "content": args.system}] if args.system else []
    history, options = opening, read_sampling(args)
    options["adapter"] = args.adapter
    with connect(args) as client:
        if not (info := client.model_info()).has_chat_template:
            raise OarlockError(f"{info.name} has no chat template; serve it with --chat-template")
        print(f"{info.name}. Ctrl-C stops an answer, /clear forgets the chat, Ctrl-D leaves.", file=sys.stderr)
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            options["messages"] = asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _answer(client, options)}]
            except grpc.RpcError as error:
                if error.code() not in _PASSING:
                    raise
                print(f"oarlock: {error.details()}", file=sys.stderr)
    return 0


def _lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _answer(client: Client, options: GenerateOptions) -> str:
    """Prints it as it comes, and then its speed."""
    began, pieces, tokens = time.perf_counter(), [], 0
    with suppress(KeyboardInterrupt), closing(client.stream(**options)) as stream:
        for chunk in stream:
            if not tokens:
                first_at, first_tokens = time.perf_counter(), len(chunk.token_ids)
            tokens += len(chunk.token_ids)
            pieces.append(chunk.text)
            print(_CONTROL_CHARACTERS.sub("", chunk.text), end="", flush=True)
    print(flush=True)
    if tokens:
        rate = (tokens - first_tokens) / (time.perf_counter() - first_at)
        speed = f", {rate:.1f} tokens a second" if rate else ""
        print(f"[{tokens} tokens, the first after {first_at - began:.2f} s{speed}]", file=sys.stderr)
    return "".join(pieces)
