"""`oarlock plan`: what serving with these flags would run and take on an H100."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from oarlock.cli.flags import add_settings, read_settings
from oarlock.engine.preview import H100_BYTES, choices, memory_needs, stream_counts
from oarlock.launch.rehearsal import rehearse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    with tempfile.TemporaryDirectory() as scratch:
        ranks = rehearse(settings, Path(scratch))

    print("Kernels of GPU 0 on an H100, by the tokens in a step:")
    counts = Counter(choices(ranks[0][0]))
    _print_table(
        [("count", "role", "weight", "decode", "prefill"), *((count, *astuple(each)) for each, count in counts.items())]
    )
    print("\nMemory in GB. The KV pool takes what is left:")
    rows: list[Sequence[object]] = [("GPU", *memory_needs(*ranks[0]), "total", "KV of 1000 tokens")]
    for rank, models in enumerate(ranks):
        sizes, kv = memory_needs(*models).values(), 1000 * models[0].kv_cache.token_bytes
        rows.append((rank, *(f"{size / 1e9:.2f}" for size in (*sizes, sum(sizes), kv))))
    _print_table(rows)
    spare = int(H100_BYTES * settings.gpu_memory_fraction) - max(sum(memory_needs(*each).values()) for each in ranks)
    if streams := stream_counts(ranks[0][0], spare):
        print("\nStreams that the KV pool holds at once, up to the longest context that fits:")
        _print_table([("context", *streams), ("streams", *streams.values())])
    return 0


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
