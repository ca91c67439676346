"""`oarlock bench`: prints a table and writes it as JSON."""

import argparse
import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

import uvloop

from oarlock.bench.cases import LONG, SHORT, Case, Timer, table_cases
from oarlock.bench.server import served
from oarlock.bench.shapes import SHAPES, write_shape
from oarlock.checkpoint.config import read_spec
from oarlock.checkpoint.locate import locate
from oarlock.client import AsyncClient
from oarlock.core.settings import Device, RandomFormat
from oarlock.core.spec import ModelSpec

_KINDS = ["start", "step", "first-token", "throughput"]


@dataclass(frozen=True, slots=True)
class Figure:
    model: str
    case: str
    value: float
    unit: str
    terabytes_per_second: float | None = None  # Of weights and KV, for a step.

    def __str__(self) -> str:
        bandwidth = "" if self.terabytes_per_second is None else f"{self.terabytes_per_second:5.2f} TB/s"
        return (
            f"{self.model:<10} {self.case:<36} {self.value:9.{0 if self.value > 999 else 2}f} {self.unit:<9}{bandwidth}"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        default=["8b:int4", "8b:bf16", "1b:bf16", "70b:int4"],
        help=f"a checkpoint, or SHAPE:FORMAT for random weights, from {', '.join(SHAPES)} and "
        f"{', '.join(get_args(RandomFormat))} (default: %(default)s)",
    )
    parser.add_argument("--only", nargs="+", choices=_KINDS, default=_KINDS, help="the kinds of row to time")
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 8, 32, 128], help="batch sizes of the step rows")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--device", choices=get_args(Device))
    parser.add_argument("--json", type=Path, default=Path("bench.json"), help="where to write (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    report = _Report(args.json)
    cases = [case for case in table_cases(args.streams) if case.kind.replace(" ", "-") in args.only]
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            shape, colon, weights = model.partition(":")
            arguments = [f"--gpus={args.gpus}", *([f"--device={args.device}"] if args.device else [])]
            if shape in SHAPES and (colon or not Path(model).exists()):
                folder = write_shape(shape, Path(scratch))
                arguments.append(f"--random-weights={weights or 'bf16'}")
            else:
                folder = locate(model, None)
            spec, arguments = read_spec(folder), [*arguments, str(folder)]
            with served(arguments, Path(scratch)) as (address, seconds):
                report.add(Figure(model, "start, no kernels cached", seconds, "s"))
                uvloop.run(_time_cases(address, model, spec, cases, report))
            if "start" in args.only:
                with served(arguments, Path(scratch)) as (_, seconds):
                    report.add(Figure(model, "start, kernels cached", seconds, "s"))
    return 0


class _Report:
    """Written after every figure, so that an interrupted run keeps what it measured."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._figures: list[Figure] = []
        self.device = ""

    def add(self, figure: Figure) -> None:
        print(figure, flush=True)
        self._figures.append(figure)
        self._path.write_text(
            json.dumps({"device": self.device, "figures": list(map(asdict, self._figures))}, indent=1)
        )


async def _time_cases(address: str, model: str, spec: ModelSpec, cases: list[Case], report: _Report) -> None:
    kv_bytes = 2 * sum(a.kv_heads * (a.key_dim + a.value_dim) for a in (layer.attention for layer in spec.layers))
    async with AsyncClient(address) as client:
        info = await client.model_info()
        report.device = f"{info.ranks} x {info.device_name}"
        report.add(Figure(model, "memory before the KV pool", info.bytes_before_kv / 1e9, "GB"))
        timer = Timer(client, info.vocab_size)
        for case in cases:
            length = case.prompt_tokens + case.new_tokens
            if length > info.max_context or (case.kind == "step" and case.streams * length > info.kv_tokens):
                print(f"{model:<10} {case.name:<36} does not fit")
                continue
            value = await timer.measure(case)
            step_bytes = info.step_bytes + case.streams * (case.prompt_tokens + (SHORT + LONG) / 2) * kv_bytes
            report.add(
                Figure(model, case.name, value, case.unit, step_bytes / value / 1e9 if case.kind == "step" else None)
            )
