"""`oarlock plan`: what serving with these flags would run and take, and how many GPUs it needs."""

import argparse
import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from oarlock.cli.flags import add_settings, read_settings
from oarlock.core.errors import StartupError
from oarlock.engine.preview import H100_BYTES, choices, kv_room, memory_needs, needed_context, stream_counts
from oarlock.launch.rehearsal import StartRank, rehearsal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--gpu-memory",
        type=_gibibytes,
        default=H100_BYTES,
        metavar="GIB",
        help=f"one GPU's memory in GiB, such as 139.8 for an H200 (default: an H100's {H100_BYTES / 2**30:.1f})",
    )


def _gibibytes(text: str) -> int:
    with suppress(ValueError):
        if 1 <= (size := float(text)) <= 4096:
            return int(size * 2**30)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB from 1 to 4096")


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    with (
        tempfile.TemporaryDirectory() as scratch,
        rehearsal(settings, Path(scratch), gpu_bytes=args.gpu_memory) as start,
    ):
        ranks = [start(rank, settings.gpus) for rank in range(settings.gpus)]
        fewest = _fewest_gpus(start, settings.gpu_memory_fraction, args.gpu_memory)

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
    spare = int(args.gpu_memory * settings.gpu_memory_fraction) - max(
        sum(memory_needs(*each).values()) for each in ranks
    )
    if streams := stream_counts(ranks[0][0], spare):
        print("\nStreams that the KV pool holds at once, up to the longest context that fits:")
        _print_table([("context", *streams), ("streams", *streams.values())])

    room, needed = min(kv_room(*models, args.gpu_memory) for models in ranks), needed_context(ranks[0][0])
    print(f"\nOn GPUs of {args.gpu_memory / 2**30:.1f} GiB:")
    print(f"--gpus {settings.gpus} " + (f"leaves KV for {room:,} tokens." if room else "does not fit."))
    if fewest:
        print(f"--gpus {fewest} is the fewest that fits, with KV for at least {needed:,} tokens.")
    else:
        print(f"No number of GPUs fits, with KV for {needed:,} tokens.")
    return 0


def _fewest_gpus(start: StartRank, fraction: float, gpu_bytes: int) -> int | None:
    """The first rank is judged, since it takes what an uneven split leaves over."""

    def fits(ranks: int) -> bool:
        decoder, draft = start(0, ranks)
        return kv_room(decoder, draft, gpu_bytes) >= needed_context(decoder)

    least = math.ceil(memory_needs(*start(0, 1))["weights"] / (gpu_bytes * fraction))
    with suppress(StartupError):  # The model cannot be split further.
        return next(filter(fits, itertools.count(least)))
    return None


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
