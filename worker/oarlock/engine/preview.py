"""Loads a model with no data and no GPU, to see what each rank would hold and which kernels it would run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch

from oarlock.comm.collectives import Collectives
from oarlock.core.settings import Settings
from oarlock.engine.loading import add_self_draft, load_decoders
from oarlock.engine.memory import GPU_RESERVE_BYTES, longest_context, pool_pages
from oarlock.kernels.cuda.matmul.expert_tiling import choose_expert_kernel
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import Experts, MatmulKernel, Matrix
from oarlock.kernels.state import StepShape
from oarlock.models.decoder import Decoder
from oarlock.models.layers.latent import LatentAttention
from oarlock.models.layers.projection import Projection
from oarlock.models.sharding import Shard
from oarlock.runner.batch import step_shapes

H100_BYTES = 85 * 10**9
_CONTEXTS = 1000, 10_000, 100_000
_USEFUL_CONTEXT = 32768


@dataclass(frozen=True, slots=True)
class MatmulChoice:
    """For matmuls of one role, format and shape."""

    role: str
    weight: str
    decode: str
    prefill: str


def empty_decoders(
    settings: Settings, folder: Path, rank: int, launcher: Launcher | None, gpu_bytes: int = H100_BYTES
) -> tuple[Decoder, Decoder | None]:
    """The model, and any draft model."""
    device = torch.device("meta")
    decoder, draft = load_decoders(
        settings, folder, device, Collectives(Shard(rank, settings.gpus), device, ""), launcher
    )
    add_self_draft(decoder, int(gpu_bytes * settings.gpu_memory_fraction) - sum(memory_needs(decoder).values()))
    return decoder, draft


def memory_needs(decoder: Decoder, draft: Decoder | None = None) -> dict[str, int]:
    """In bytes, before the KV pool."""
    context, projections = decoder.context, decoder.projections
    own_draft = sum(projection.draft.nbytes for projection in projections if projection.draft)
    own_draft += decoder.draft_head.weight_bytes if decoder.draft_head else 0
    return {
        "weights": decoder.weight_bytes - own_draft,
        "draft": draft.weight_bytes + draft.context.buffers.nbytes if draft else own_draft,
        "adapters": sum(projection.adapter_bytes for projection in projections),
        "buffers": context.buffers.nbytes + context.backend.state.words.nbytes,
        "CUDA": GPU_RESERVE_BYTES,
    }


def stream_counts(decoder: Decoder, spare: int) -> dict[int, int]:
    """By their context, how many streams can decode at once in a pool of `spare` bytes."""
    limits = decoder.context.limits
    pages = pool_pages(decoder.context.settings, limits, spare)
    longest = min(limits.max_context, longest_context(limits, pages))
    contexts = [*(each for each in _CONTEXTS if each < longest), longest] if longest else []
    return {each: min(limits.layout.streams(pages, each), limits.slots) for each in contexts}


def kv_room(decoder: Decoder, draft: Decoder | None, gpu_bytes: int) -> int:
    """The longest context that the KV pool would have room for."""
    settings, limits = decoder.context.settings, decoder.context.limits
    spare = int(gpu_bytes * settings.gpu_memory_fraction) - sum(memory_needs(decoder, draft).values())
    return longest_context(limits, max(0, spare // limits.layout.page_bytes))


def needed_context(decoder: Decoder) -> int:
    """What a model must have room for, to count as fitting."""
    settings = decoder.context.settings
    asked = max(settings.max_context or 0, settings.kv_tokens or 0)
    return asked or min(decoder.spec.max_context, _USEFUL_CONTEXT)


def choices(decoder: Decoder) -> list[MatmulChoice]:
    """One for each matmul."""
    decode, prefill = _phases(decoder)
    by_projection = {
        each: MatmulChoice(each.role, _describe(each.matrix), _ranges(each, decode), _ranges(each, prefill))
        for each in set(decoder.projections)
    }
    for block in decoder.blocks:
        if isinstance(block, LatentAttention):
            by_projection[block.kv_b] = replace(
                by_projection[block.kv_b], decode="absorbed", prefill="absorbed or expanded"
            )
    routed = [
        MatmulChoice(
            role,
            f"{each.count} x {_describe(replace(matrix, rows=matrix.rows // each.count))}",
            *_expert_ranges(each, decoder),
        )
        for each in decoder.experts
        for role, matrix in (("experts' gate_proj+up_proj", each.gate_up), ("experts' down_proj", each.down))
    ]
    return [*(by_projection[each] for each in decoder.projections), *routed]


def _expert_ranges(experts: Experts, decoder: Decoder) -> list[str]:
    has_gemm = MatmulKernel.GEMM in decoder.context.ops.kernels
    return [
        _runs(shapes, lambda shape: choose_expert_kernel(experts, shape.tokens, has_gemm).value)
        for shapes in _phases(decoder)
    ]


def _phases(decoder: Decoder) -> list[list[StepShape]]:
    """The shapes of decode steps, and of the others."""
    shapes = step_shapes(decoder.context.limits, adapters=False)
    return [[shape for shape in shapes if shape.decoding == phase] for phase in (True, False)]


def _runs(shapes: list[StepShape], choice: Callable[[StepShape], str]) -> str:
    return ", ".join(f"{name} to {list(run)[-1].tokens}" for name, run in groupby(shapes, choice))


def _describe(matrix: Matrix) -> str:
    code, group, scales, _ = matrix.decoding
    name = code.lower() if matrix.packed else str(matrix.data.dtype).removeprefix("torch.")
    details = f" g{group}" * (scales != "NO_SCALES") + " act-order" * (matrix.order is not None)
    return f"{matrix.rows} x {matrix.columns} {name}{details}"


def _ranges(projection: Projection, shapes: list[StepShape]) -> str:
    def choice(shape: StepShape) -> str:
        matrix, kernel, _ = projection.matmul(shape)
        return kernel.value + " on the copy" * (matrix is projection.copy)

    return _runs(shapes, choice)
