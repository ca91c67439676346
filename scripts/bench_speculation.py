"""Measures the gain from speculation on a real chat model with one stream, and projects it to a larger model."""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from measure.projection import Projector, Tally
from msgspec.structs import replace

from oarlock import Client
from oarlock.bench.prompts import PROMPTS
from oarlock.bench.server import served
from oarlock.core.requests import Request, Sampling
from oarlock.core.speculation import DRAFT, LOOKUP, Costs
from oarlock.serving.text.pretrained import load_tokenizer
from oarlock.weights.sources.locate import locate

MAX_TOKENS = 96
PROGRAM = "\n\n".join(
    f'def {name}_total(orders, tax):\n    """Add up the {name} of all orders."""\n    result = 0\n'
    f'    for order in orders:\n        if order.get("{name}") is not None:\n'
    f'            result += order["{name}"] * (1 + tax)\n    return round(result, {digits})'
    for digits, name in enumerate(("price", "shipping", "discount", "refund"), start=1)
)
EDIT = f"Rename the variable `result` to `total` in this code, and print all of it.\n\n```python\n{PROGRAM}\n```"


def cases(args: argparse.Namespace) -> Iterator[tuple[str, list[str], float]]:
    """A label, the prompts and a temperature."""
    for kind in args.kinds:
        spread = [PROMPTS[kind][index * 7 % len(PROMPTS[kind])] for index in range(args.prompts)]
        for temperature in (0, 0.7):
            yield f"{kind:<8} at {temperature:<4}", spread, temperature


def measure(client: Client, prompts: Sequence[str], max_tokens: int, temperature: float) -> str:
    [before] = client.status().replicas
    tokens, seconds = 0, 0.0
    for seed, prompt in enumerate(prompts):
        messages = [{"role": "user", "content": prompt}]
        chunks = client.stream(messages=messages, max_tokens=max_tokens, temperature=temperature, seed=seed)
        next(chunks)
        began = time.perf_counter()
        tokens += sum(len(chunk.token_ids) for chunk in chunks)
        seconds += time.perf_counter() - began
    [after] = client.status().replicas
    drafted, accepted = after.guesses - before.guesses, after.right_guesses - before.right_guesses
    acceptance = f"{accepted / drafted:.1%} of {drafted} draft tokens accepted" if drafted else "no draft tokens"
    return f"{1e3 * seconds / tokens:.3f} ms a token, {tokens / (tokens - accepted):.2f} tokens a pass, {acceptance}"


def project(args: argparse.Namespace, cache: Path) -> None:
    decode, draft, verify_8, verify_16 = (milliseconds / 1e3 for milliseconds in args.costs)
    costs = Costs({1: decode}, {8: verify_8, 16: verify_16}, 0, (LOOKUP, replace(DRAFT, seconds={1: draft})))
    folder = locate(args.model, None)
    tokenizer, projector = load_tokenizer(folder, args.model, None), Projector(folder, costs, cache)
    stops = frozenset(() if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])
    for label, prompts, temperature in cases(args):
        asked = [[{"role": "user", "content": prompt}] for prompt in prompts]
        chats = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        tally = projector.run(
            Request(seed, chat, MAX_TOKENS, Sampling(temperature=temperature, seed=seed), stops)
            for seed, chat in enumerate(chats)
        )
        print(f"{'project':<8}{label}", describe(tally), flush=True)


def describe(tally: Tally) -> str:
    steps = max(tally.draft_steps, 1)
    return (
        f"{1e3 * tally.seconds / tally.tokens:.3f} ms a token; {tally.draft_steps} steps of the draft, each with "
        f"{tally.draft_tokens / steps:.2f} drafted and {tally.tokens_from_drafts / steps:.2f} tokens; "
        f"{tally.lookup_steps} of lookup; {tally.plain_steps} plain steps"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "--modes", nargs="+", default=["off", "auto", "project"], help="values of --speculation, or `project`"
    )
    parser.add_argument("--kinds", nargs="+", default=list(PROMPTS), choices=list(PROMPTS))
    parser.add_argument("--prompts", type=int, default=10, help="of each kind")
    parser.add_argument(
        "--costs",
        nargs=4,
        type=float,
        default=[5.15, 1.91, 5.39, 5.8],
        metavar=("STEP", "DRAFT", "VERIFY_8", "VERIFY_16"),
        help="the larger model's milliseconds; by default the 8B bf16 shape's on an H100",
    )
    args, serve_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as cache:
        for mode in args.modes:
            if mode == "project":
                project(args, Path(cache))
                continue
            flags = [*serve_flags, "--no-prefix-cache", f"--speculation={mode}", args.model]
            with served(flags, Path(cache)) as (address, _), Client(address) as client:
                for label, prompts, temperature in cases(args):
                    print(f"{mode:<8}{label}", measure(client, prompts, MAX_TOKENS, temperature))
                print(f"{mode:<8}{'edit':<8} at 0   ", measure(client, [EDIT] * 2, 320, 0))


if __name__ == "__main__":
    main()
