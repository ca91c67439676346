"""`oarlock bench`: prints a table and writes it as JSON."""

import argparse
import json
import shlex
import socket
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

import uvloop
from tokenizers import Tokenizer

from oarlock.bench.adapter import write_adapter
from oarlock.bench.cases import LONG, SHORT, TOKENIZED_KINDS, Case, Kind, all_cases, context_case
from oarlock.bench.server import served
from oarlock.bench.shapes import SHAPES, write_shape
from oarlock.bench.timer import FIRST_TOKEN, Timer
from oarlock.client import AsyncClient
from oarlock.core.arithmetic import ceil_div
from oarlock.core.errors import OarlockError
from oarlock.core.plan import PAGE_TOKENS
from oarlock.core.settings import LOOPBACK, RandomFormat
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.experts import ExpertsSpec, distinct_experts
from oarlock.models.blocks.latent import LatentAttentionSpec
from oarlock.models.sharding import Shard
from oarlock.models.spec import ModelSpec
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.locate import locate, locate_small_files

_KINDS = ["start", *get_args(Kind)]
_TABLE_KINDS = [kind for kind in _KINDS if kind not in ("stall", "load", "long-load", *TOKENIZED_KINDS)]
_CONTEXTS = ("8192", "32768", "100000", "32x4096")


@dataclass(frozen=True, slots=True)
class Figure:
    model: str
    case: str
    value: float
    unit: str
    terabytes_per_second: float | None = None  # Of weights and KV, for a step.

    def __str__(self) -> str:
        bandwidth = "" if self.terabytes_per_second is None else f"{self.terabytes_per_second:5.2f} TB/s"
        digits = 0 if self.value > 999 else 2
        return f"{self.model:<18} {self.case:<60} {self.value:9.{digits}f} {self.unit:<9}{bandwidth}".rstrip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        default=["8b:int4", "8b:fp8", "8b:bf16", "1b:bf16", "70b:int4"],
        help=f"a checkpoint, or SHAPE:FORMAT for random weights, from {', '.join(SHAPES)} and "
        f"{', '.join(get_args(RandomFormat))} (default: %(default)s)",
    )
    parser.add_argument("--only", nargs="+", choices=_KINDS, default=_TABLE_KINDS, help="(default: %(default)s)")
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 8, 32, 128], help="batch sizes of the step rows")
    parser.add_argument(
        "--contexts",
        nargs="+",
        type=context_case,
        metavar="[STREAMSx]TOKENS",
        default=[context_case(text) for text in _CONTEXTS],
        help=f"prompts of the context rows (default: {' '.join(_CONTEXTS)})",
    )
    parser.add_argument("--lora-rank", type=int, help="use a random adapter of this rank on every projection")
    parser.add_argument("--tokenizer", help="a folder or hub name, to give the shapes its tokenizer")
    parser.add_argument("--serve", type=shlex.split, default=[], help="flags for the server: --serve='--gpus 2'")
    parser.add_argument("--json", type=Path, default=Path("bench.json"), help="where to write (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    report = _Report(args.json)
    cases = [case for case in all_cases(args.streams, args.contexts) if case.kind in args.only]
    tokenizer_folder = locate_small_files(args.tokenizer) if args.tokenizer else None
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder, arguments = _prepare(model, args.lora_rank, tokenizer_folder, Path(scratch))
            tokenizer = _read_tokenizer(folder) if any(case.kind in TOKENIZED_KINDS for case in cases) else None
            port = _free_port()
            http = [f"--openai-port={port}"] if "http" in args.only else []
            with served([*args.serve, *http, *arguments], Path(scratch)) as (address, seconds):
                report.add(Figure(model, "start, no kernels cached", seconds, "s"))
                url, fp8_kv = f"http://{LOOPBACK}:{port}", "--fp8-kv" in args.serve
                uvloop.run(_time_cases(address, model, read_spec(folder), tokenizer, cases, report, url, fp8_kv))
            if "start" in args.only:
                with served([*args.serve, *arguments], Path(scratch)) as (_, seconds):
                    report.add(Figure(model, "start, kernels cached", seconds, "s"))
            if "start" in args.only and http:
                with served([*args.serve, *http, *arguments], Path(scratch)) as (_, seconds):
                    report.add(Figure(model, "start, kernels cached, with --openai-port", seconds, "s"))
    return 0


def _prepare(model: str, lora_rank: int | None, tokenizer: Path | None, scratch: Path) -> tuple[Path, list[str]]:
    """The model's folder, and the arguments that serve it."""
    shape, colon, weights = model.partition(":")
    if shape in SHAPES and (colon or not Path(model).exists()):
        folder, flags = write_shape(shape, scratch, tokenizer), [f"--random-weights={weights or 'bf16'}"]
    else:
        folder, flags = locate(model, None), []
    if lora_rank:
        flags.append(f"--lora=random={write_adapter(read_spec(folder), lora_rank, scratch / 'adapter')}")
    return folder, [*flags, str(folder)]


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _read_tokenizer(folder: Path) -> Tokenizer:
    if not (file := folder / "tokenizer.json").exists():
        raise OarlockError(f"the {', '.join(TOKENIZED_KINDS)} cases need a tokenizer.json; a shape takes --tokenizer")
    return Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))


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


async def _time_cases(
    address: str,
    model: str,
    spec: ModelSpec,
    tokenizer: Tokenizer | None,
    cases: list[Case],
    report: _Report,
    url: str,
    fp8_kv: bool,
) -> None:
    async with AsyncClient(address) as client:
        info = await client.model_info()
        report.device = f"{info.ranks} x {info.device_name}"
        report.add(Figure(model, "memory before the KV pool", info.bytes_before_kv / 1e9, "GB"))
        timer = Timer(client, info.vocab_size, next(iter(info.adapters), None), tokenizer, url)
        sparse = next(iter(spec.blocks(ExpertsSpec)), None)
        for case in cases:
            pages = case.streams * (ceil_div(case.longest, PAGE_TOKENS) + info.stream_pages)
            if case.longest > info.max_context or (case.is_step and pages > info.pages):
                print(f"{model:<18} {case.name:<60} does not fit")
                continue
            before = await _draft_counts(client)
            readings = await timer.measure(case)
            drafted, accepted = (now - then for now, then in zip(await _draft_counts(client), before, strict=True))
            for detail, value, unit in readings:
                plain_steps = case.is_step and not drafted and detail != FIRST_TOKEN
                known = plain_steps and (case.streams == 1 or not sparse)  # More streams read more experts.
                bandwidth = (info.step_bytes + _kv_bytes(spec, case, fp8_kv)) / value / 1e9 if known else None
                report.add(Figure(model, ", ".join(filter(None, (case.name, detail))), value, unit, bandwidth))
            if sparse and case.is_step and (read := (await client.status()).replicas[0].distinct_experts):
                router, held = sparse.router, sparse.stack(spec.hidden, Shard(0, info.ranks)).held
                uniform = distinct_experts(router.experts, router.top_k, case.streams) * len(held) / router.experts
                report.add(Figure(model, f"{case.name}, read in a layer ({uniform:.1f} if uniform)", read, "experts"))
            if drafted:
                report.add(Figure(model, f"{case.name}, right of {drafted} guesses", 100 * accepted / drafted, "%"))


async def _draft_counts(client: AsyncClient) -> tuple[int, int]:
    """So far: the draft tokens, and those of them that were accepted."""
    replicas = (await client.status()).replicas
    return sum(each.guesses for each in replicas), sum(each.right_guesses for each in replicas)


def _kv_bytes(spec: ModelSpec, case: Case, fp8_kv: bool) -> float:
    """What the case's mean step reads of the keys and values."""
    itemsize = 1 if fp8_kv else 2
    context = case.prompt_tokens + (SHORT + LONG) / 2
    latents = sum(each.latent_dim + each.rope_dim for each in spec.blocks(LatentAttentionSpec)) * context
    others = sum(
        heads.kv_heads * (heads.key_dim + heads.value_dim) * min(context, heads.window or context)
        for heads in spec.blocks(AttentionSpec)
    )
    return case.streams * itemsize * (latents + others)
