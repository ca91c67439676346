"""Measures acceptance, and the gain from speculation, on a real chat model with one stream."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from oarlock import Client
from oarlock.bench.prompts import EDIT, PROMPTS
from oarlock.bench.server import served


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
    guesses, right = after.guesses - before.guesses, after.right_guesses - before.right_guesses
    acceptance = f"{right / guesses:.1%} of {guesses} guesses accepted" if guesses else "no guesses"
    return f"{1e3 * seconds / tokens:.3f} ms a token, {tokens / (tokens - right):.2f} tokens a pass, {acceptance}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--modes", nargs="+", default=["off", "auto", "always"], help="values of --speculation")
    parser.add_argument("--prompts", type=int, default=10, help="of each kind")
    args, serve_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as cache:
        for mode in args.modes:
            flags = [*serve_flags, f"--speculation={mode}", args.model]
            with served(flags, Path(cache)) as (address, _), Client(address) as client:
                for kind, prompts in PROMPTS.items():
                    spread = [prompts[index * 7 % len(prompts)] for index in range(args.prompts)]
                    for temperature in (0, 0.7):
                        print(f"{mode:<7}{kind:<8} at {temperature:<4}", measure(client, spread, 96, temperature))
                print(f"{mode:<7}{'edit':<8} at 0   ", measure(client, [EDIT] * 2, 320, 0))


if __name__ == "__main__":
    main()
