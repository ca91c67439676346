"""Sweeps rank counts and replicas over the GPUs that it finds. Prints a table, and writes it as JSON and as a plot.

Flags that are not listed here go to `oarlock serve`.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import uvloop
from matplotlib import pyplot
from measure.shard import shard_step_milliseconds

from oarlock.bench.cases import Case
from oarlock.bench.server import served
from oarlock.bench.shapes import SHAPES, write_shape
from oarlock.bench.timer import Timer
from oarlock.client import AsyncClient
from oarlock.core.settings import Settings
from oarlock.launch.ray.cluster import joined_ray
from oarlock.weights.sources.config import read_spec

Row = dict[str, str | int | float]


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--shape", choices=SHAPES, default="70b")
    parser.add_argument("--format", default="int4", help="as for --random-weights")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--replicas", type=int, nargs="+", default=[2, 4, 8], help="besides 1")
    parser.add_argument("--streams", type=int, default=64, help="on each replica, for the throughput")
    parser.add_argument("--latency", type=float, default=20, help="microseconds of an all-reduce, for projections")
    parser.add_argument("--ray-address", help="of a running cluster; the hosts must share the folder of --out")
    parser.add_argument("--share-gpu", action="store_true", help="run every rank on one GPU, which only tests them")
    parser.add_argument("--out", type=Path, default=Path("ranks"), help="gets the suffixes .json and .svg")
    return parser.parse_known_args()


def count_gpus(args: argparse.Namespace) -> int:
    if args.share_gpu:
        return max(args.ranks) * max(args.replicas)
    if not args.ray_address:
        return torch.cuda.device_count()
    with joined_ray(args.ray_address):
        import ray

        return int(ray.available_resources().get("GPU", 0))


async def time_server(address: str, streams: int) -> Row:
    async with AsyncClient(address) as client:
        timer = Timer(client, (await client.model_info()).vocab_size, adapter=None)
        [step], [rate] = await timer.measure(Case("step")), await timer.measure(Case("throughput", streams))
    return {"step ms": step.value, "tokens/s": rate.value}


def sweep(args: argparse.Namespace, serve_flags: list[str], folder: Path) -> Iterator[Row]:
    gpus = count_gpus(args)
    flags = [str(folder), f"--random-weights={args.format}"]
    flags += [f"--ray-address={args.ray_address}"] * bool(args.ray_address)
    flags += ["--share-gpu", f"--kv-tokens={512 * args.streams}"] * args.share_gpu
    for ranks in sorted(args.ranks):
        options = {"max_streams": 1, "step_tokens": 128, "speculation": "off", "share_gpu": args.share_gpu}
        settings = Settings(model=str(folder), gpus=ranks, random_weights=args.format, **options)
        if ranks > gpus:
            collectives = len(read_spec(folder).all_blocks) + 3  # With the embedding's, and two to sample.
            for kind, share in shard_step_milliseconds(settings, folder).items():
                step = share + collectives * args.latency / 1e3
                yield {"kind": f"{kind} projection", "ranks": ranks, "replicas": 1, "share ms": share, "step ms": step}
            torch.cuda.empty_cache()
            continue
        one_host = ranks > 1 and (args.share_gpu or ranks <= torch.cuda.device_count())
        for kind in ("nccl", "peer") if one_host else ("nccl",):
            for replicas in (count for count in sorted({1, *args.replicas}) if count * ranks <= gpus):
                sizes = [f"--gpus={ranks}", f"--replicas={replicas}", f"--all-reduce={kind}"]
                with served([*flags, *sizes, *serve_flags], folder) as (address, _):
                    figures = uvloop.run(time_server(address, args.streams * replicas))
                yield {"kind": kind, "ranks": ranks, "replicas": replicas, **figures}


def add_efficiencies(rows: list[Row]) -> None:
    """Speed for each GPU, against the first row's."""
    first = rows[0]
    for row in rows:
        row["step efficiency"] = first["step ms"] * first["ranks"] / (row["step ms"] * row["ranks"])
        if "tokens/s" in row:
            rate, first_rate = (each["tokens/s"] / each["ranks"] / each["replicas"] for each in (row, first))
            row["throughput efficiency"] = rate / first_rate


def report(rows: list[Row], args: argparse.Namespace) -> None:
    title = f"{args.shape} {args.format}" + " on one shared GPU: a test, not a speed" * args.share_gpu
    columns = list(dict.fromkeys(name for row in rows for name in row))
    print(title)
    for cells in (columns, *([row.get(name, "") for name in columns] for row in rows)):
        texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
        print("  ".join(text.rjust(max(len(name), 10)) for text, name in zip(texts, columns, strict=True)))
    args.out.with_suffix(".json").write_text(json.dumps({"title": title, "rows": rows}, indent=1))
    for kind in dict.fromkeys(row["kind"] for row in rows):
        points = [(row["ranks"], row["step ms"]) for row in rows if row["kind"] == kind and row["replicas"] == 1]
        pyplot.plot(*zip(*points, strict=True), "o--" if kind.endswith("projection") else "o-", label=kind)
    pyplot.gca().set(title=title, xlabel="ranks", ylabel="milliseconds a step, one stream", ylim=0)
    pyplot.legend()
    pyplot.savefig(args.out.with_suffix(".svg"))


def main() -> None:
    args, serve_flags = parse()
    rows: list[Row] = []
    try:
        with tempfile.TemporaryDirectory(dir=args.out.resolve().parent) as scratch:
            for row in sweep(args, serve_flags, write_shape(args.shape, Path(scratch))):
                print(row, file=sys.stderr)
                rows.append(row)
    finally:
        if rows:  # A sweep that fails keeps what it has measured.
            add_efficiencies(rows)
            report(rows, args)


if __name__ == "__main__":
    main()
