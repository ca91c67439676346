"""The sampling flags of commands that ask for an answer."""

import argparse

from oarlock.client.requests import GenerateOptions


def add_sampling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-tokens", type=int, help="by default, up to the end of the context")
    parser.add_argument("--temperature", type=float, help="0 is greedy; by default the model's")
    parser.add_argument("--seed", type=int, help="by default a random one")


def read_sampling(args: argparse.Namespace) -> GenerateOptions:
    return GenerateOptions(max_tokens=args.max_tokens, temperature=args.temperature, seed=args.seed)
