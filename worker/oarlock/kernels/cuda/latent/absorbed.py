"""Launches attention over the latents as they are, between the two halves of kv_b_proj."""

import math
from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.core.cache import PAGE_TOKENS
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.latent.arguments import latent_defines, pages_argument
from oarlock.kernels.cuda.latent.work import LatentWork
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import VEC8, KvPages, LatentHeads, Matmul
from oarlock.kernels.state import DeviceState

_MOST_OCTETS = 3  # Of heads, that share one read of a page. Registers hold no more.
_FUSED_MERGE_TOKENS = 4  # Up to here, project_heads has a thread for each vec8 that it would merge.


class AbsorbedAttention:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState, work: LatentWork) -> None:
        self._launcher, self._buffers, self._state, self._work = launcher, buffers, state, work

    def reserve(self, heads: LatentHeads) -> None:
        spec, dtype = heads.spec, self._launcher.dtype
        width = spec.latent_dim + spec.rope_dim
        self._buffers.reserve(Region.ABSORBED, dtype, self._state.limits.tokens, heads.count, width)
        self._buffers.reserve(Region.WORKSPACE, dtype, self._work.most_splits, heads.count, spec.latent_dim + 2)

    def attend(self, queries: Tensor, heads: LatentHeads, kv_b: Matmul, pages: KvPages, out: Tensor) -> None:
        spec, launcher, tokens, defines = heads.spec, self._launcher, len(out), latent_defines(heads, pages)
        middle = self._buffers.view(
            Region.ABSORBED, launcher.dtype, tokens, heads.count, spec.latent_dim + spec.rope_dim
        )
        self._project(queries, heads, kv_b, defines | {"ABSORBS": 1, "MERGES": 0}, middle)
        self._attend(middle, heads, pages)
        fused = tokens <= _FUSED_MERGE_TOKENS and kv_b.lora is None
        if not fused:
            launcher.launch_small(
                "merge_latent",
                min(ceil_div(tokens * heads.count * spec.latent_dim, 256 * VEC8), 4 * launcher.gpu.sms),
                256,
                tokens,
                defines,
                work=self._work.argument,
                partials=self._partials(heads),
                out=middle,
            )
        self._project(middle, heads, kv_b, defines | {"ABSORBS": 0, "MERGES": int(fused)}, out)

    def _attend(self, queries: Tensor, heads: LatentHeads, pages: KvPages) -> None:
        launcher = self._launcher
        octets = ceil_div(heads.count, 8 * ceil_div(heads.count, 8 * _MOST_OCTETS))
        warps = ceil_div(heads.spec.latent_dim, 64)
        launcher.launch(
            "latent_attention",
            latent_defines(heads, pages) | {"WARPS": warps, "OCTETS": octets},
            (launcher.gpu.sms, 1),
            32 * (warps + octets + 1),
            shared_bytes=launcher.gpu.chained_shared_bytes,
            keys=launcher.tma_matrix(pages.key_rows, PAGE_TOKENS),
            latents=launcher.tma_matrix(pages.value_rows, PAGE_TOKENS),
            pages=pages_argument(pages),
            work=self._work.argument,
            partials=self._partials(heads),
            queries=queries,
            scale=heads.spec.scale * math.log2(math.e),
        )

    def _project(self, x: Tensor, heads: LatentHeads, kv_b: Matmul, defines: dict[str, int], out: Tensor) -> None:
        launcher, gpu, (matrix, _, lora), tokens = self._launcher, self._launcher.gpu, kv_b, len(out)
        shared: dict[str, Any] = {
            "work": self._work.argument,
            "x": x,
            "x_stride": x.stride(0),
            "out": out,
            "heads": heads.count,
        }
        groups = min(ceil_div(tokens, 32), ceil_div(gpu.sms, 2 * heads.count))
        launcher.launch(
            "project_heads",
            defines,
            (gpu.sms * (2 if groups > 1 and gpu.fits_two_kernels else 1), 1),
            256,
            shared_bytes=gpu.chained_shared_bytes,
            partials=self._partials(heads),
            weights=matrix.data,
            weight_stride=matrix.data.stride(0),
            angles=heads.angles,
            groups=groups,
            **shared,
        )
        if lora:
            launcher.launch_small(
                "adapt_heads",
                min(ceil_div(tokens * heads.count, 8), 4 * gpu.sms),
                256,
                tokens,
                defines,
                tokens=self._state.tokens,
                lora_a=lora.lora_a,
                lora_b=lora.lora_b,
                ranks=lora.ranks,
                adapters=len(lora.ranks),
                width=lora.lora_a.shape[1],
                a_stride=lora.lora_a.stride(1),
                **shared,
            )

    def _partials(self, heads: LatentHeads) -> dict[str, Any]:
        count, width = self._work.most_splits * heads.count, heads.spec.latent_dim
        space = self._buffers.view(Region.WORKSPACE, self._launcher.dtype, count * (width + 2))
        return {
            "means": space[: count * width],
            "logs": space[count * width :].view(torch.float32),
            "heads": heads.count,
        }
