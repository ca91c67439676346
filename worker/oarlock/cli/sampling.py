"""The sampling flags of commands that ask for an answer."""

import argparse

from oarlock.client.requests import GenerateOptions


def add_sampling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-tokens", type=int, help="by default, up to the end of the context")
    parser.add_argument("--temperature", type=float, help="0 is greedy; by default the model's")
    parser.add_argument("--seed", type=int, help="by default a random one")
    parser.add_argument("--reasoning-effort", help="none, low, medium or high; by default the model's")
    parser.add_argument("--thinking-token-budget", type=int, help="end the reasoning after so many tokens")
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--json-schema", metavar="SCHEMA", help="answer with JSON that this schema accepts")
    shape.add_argument("--regex", help="answer with a match of this regular expression")
    shape.add_argument(
        "--choice", action="append", dest="choices", metavar="TEXT", help="one allowed answer; repeatable"
    )
    shape.add_argument("--grammar", help="answer in the language of this Lark or GBNF grammar")


def read_sampling(args: argparse.Namespace) -> GenerateOptions:
    return GenerateOptions(
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        seed=args.seed,
        reasoning_effort=args.reasoning_effort,
        thinking_token_budget=args.thinking_token_budget,
        json_schema=args.json_schema,
        regex=args.regex,
        choices=args.choices,
        grammar=args.grammar,
    )
