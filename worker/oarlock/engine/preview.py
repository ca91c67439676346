"""Loads a model with no data and no GPU, to see what each rank would hold and which kernels it would run."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch

from oarlock.checkpoint.source import open_source
from oarlock.comm.collectives import Collectives
from oarlock.core.settings import Settings
from oarlock.core.sharding import Shard
from oarlock.core.spec import ModelSpec
from oarlock.engine.loading import make_context
from oarlock.kernels.cuda.launcher import Launcher
from oarlock.kernels.operands import Matrix
from oarlock.kernels.state import StepShape
from oarlock.layers.projection import Projection
from oarlock.models.builder import build_decoder
from oarlock.models.decoder import Decoder
from oarlock.planner.memory import GPU_RESERVE_BYTES
from oarlock.runner.layout import step_shapes


@dataclass(frozen=True, slots=True)
class Choice:
    """For products of one role, format and shape."""

    role: str
    weight: str
    decode: str
    prefill: str


def empty_decoder(settings: Settings, folder: Path, spec: ModelSpec, rank: int, launcher: Launcher) -> Decoder:
    device = torch.device("meta")
    context = make_context(settings, spec, device, Collectives(Shard(rank, settings.gpus), device, ""), launcher)
    source = open_source(folder, spec, device, settings.random_weights)
    try:
        return build_decoder(context, spec, source, lambda done: None)
    finally:
        source.close()


def memory_needs(decoder: Decoder) -> dict[str, int]:
    """In bytes, before the KV pool."""
    context = decoder.context
    return {
        "weights": decoder.weight_bytes,
        "adapters": sum(projection.adapter_bytes for projection in decoder.projections),
        "buffers": context.buffers.nbytes + context.backend.state.words.nbytes,
        "CUDA": GPU_RESERVE_BYTES,
    }


def choices(decoder: Decoder) -> list[Choice]:
    """One for each product."""
    shapes = step_shapes(decoder.context.limits, adapters=False)
    decode, prefill = ([shape for shape in shapes if shape.decoding == phase] for phase in (True, False))
    return [
        Choice(each.role, _describe(each.matrix), _ranges(each, decode), _ranges(each, prefill))
        for each in decoder.projections
    ]


def _describe(matrix: Matrix) -> str:
    code, group, scales, _ = matrix.decoding
    name = code.lower() if matrix.packed else str(matrix.data.dtype).removeprefix("torch.")
    details = f" g{group}" * (scales != "NO_SCALES") + " act-order" * (matrix.order is not None)
    return f"{matrix.rows} x {matrix.columns} {name}{details}"


def _ranges(projection: Projection, shapes: list[StepShape]) -> str:
    def choice(shape: StepShape) -> str:
        matrix, kernel, _ = projection.product(shape)
        return kernel.value + " on the copy" * (matrix is projection.copy)

    return ", ".join(f"{name} to {list(run)[-1].tokens}" for name, run in groupby(shapes, choice))
