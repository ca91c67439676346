import argparse
import json
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import grpc

from oarlock.cli.connect import add_connection, connect
from oarlock.cli.printer import Printer
from oarlock.cli.sampling import add_sampling, read_sampling
from oarlock.client import Client
from oarlock.client.requests import GenerateOptions
from oarlock.core.errors import OarlockError

_PASSING = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)

Message = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection(parser)
    add_sampling(parser)
    parser.add_argument("--system", help="a system message to begin with")
    parser.add_argument("--adapter", help="the name of a loaded LoRA adapter")
    parser.add_argument("--tools", metavar="FILE", help="a JSON list of tools to offer; you type each call's result")


def run(args: argparse.Namespace) -> int:
    opening: list[Message] = [{"role": "system", "content": args.system}] if args.system else []
    history, options = opening, read_sampling(args)
    options["adapter"], options["tools"] = args.adapter, args.tools and _read_tools(args.tools)
    with connect(args) as client, suppress(EOFError):
        if not (info := client.model_info()).has_chat_template:
            raise OarlockError(f"{info.name} has no chat template; serve it with --chat-template")
        print(f"{info.name}. Ctrl-C stops an answer, /clear forgets the chat, Ctrl-D leaves.", file=sys.stderr)
        while True:
            if (line := _read_line("> ")) == "/clear":
                history = opening
                continue
            try:
                history = _converse(client, options, [*history, {"role": "user", "content": line}])
            except grpc.RpcError as error:
                if error.code() not in _PASSING:
                    raise
                print(f"oarlock: {error.details()}", file=sys.stderr)
    return 0


def _read_tools(file: str) -> list[Any]:
    try:
        tools = json.loads(Path(file).read_bytes())
    except (OSError, ValueError) as error:
        raise OarlockError(f"--tools {file} cannot be read as JSON: {error}") from error
    if not isinstance(tools, list):
        raise OarlockError(f"--tools {file} must hold a list")
    return tools


def _read_line(prompt: str) -> str:
    while not (line := input(prompt if sys.stdin.isatty() else "").strip()):
        pass
    return line


def _converse(client: Client, options: GenerateOptions, messages: list[Message]) -> list[Message]:
    """Until the model answers without a call."""
    while True:
        options["messages"] = messages
        messages = [*messages, reply := _answer(client, options)]
        if not reply["tool_calls"]:
            return messages
        for number, call in enumerate(reply["tool_calls"], 1):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": _read_line(f"result {number}> ")})


def _answer(client: Client, options: GenerateOptions) -> Message:
    """Prints it as it comes, and then its speed."""
    began, printer, chunks, tokens = time.perf_counter(), Printer(sys.stdout), [], 0
    with suppress(KeyboardInterrupt), closing(client.stream(**options)) as stream:
        for chunk in stream:
            if not tokens:
                first_at, first_tokens = time.perf_counter(), len(chunk.token_ids)
            tokens += len(chunk.token_ids)
            chunks.append(chunk)
            printer.show(chunk)
    printer.end()
    if tokens:
        rate = (tokens - first_tokens) / (time.perf_counter() - first_at)
        speed = f", {rate:.1f} tokens a second" if rate else ""
        print(f"[{tokens} tokens, the first after {first_at - began:.2f} s{speed}]", file=sys.stderr)
    calls: dict[int, Message] = {}
    if chunks and chunks[-1].finish_reason == "tool_calls":  # Any others were cut short.
        for piece in (piece for chunk in chunks for piece in chunk.tool_calls):
            call = calls.setdefault(piece.index, {"id": piece.id, "name": piece.name, "arguments": ""})
            call["arguments"] += piece.arguments
    text, reasoning = "".join(chunk.text for chunk in chunks), "".join(chunk.reasoning for chunk in chunks)
    return {"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": list(calls.values())}
