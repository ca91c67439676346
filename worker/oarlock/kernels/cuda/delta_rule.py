"""Launches the kernels of Gated DeltaNet. See csrc/recurrent/delta_rule.cuh."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.runtime.constants import constant
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import CHAIN_TOKENS
from oarlock.kernels.operands import Activations, DeltaHeads, DeltaInputs, StatePieces, state_argument
from oarlock.kernels.state import DeviceState, StepShape

HEAD_DIM_UNIT, MAX_HEAD_DIM, MAX_TAPS = 64, 128, 5
_CHUNK_TOKENS = constant("DELTA_CHUNK_TOKENS")


class DeltaRule:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self._launcher = launcher
        self._buffers = buffers
        self._state = state

    def reserve(self, heads: DeltaHeads) -> None:
        self._buffers.reserve(Region.WORKSPACE, torch.uint8, self._state.limits.tokens, sum(_chunk_bytes(heads)))

    def __call__(
        self,
        inputs: DeltaInputs,
        heads: DeltaHeads,
        pieces: Sequence[StatePieces],
        shape: StepShape,
        inverse_perm: Tensor | None,
        out: Tensor,
    ) -> Activations:
        state, gpu, chained = self._state, self._launcher.gpu, shape.tokens <= CHAIN_TOKENS
        defines = {"KEY_DIM": heads.spec.key_dim, "VALUE_DIM": heads.spec.value_dim, "TAPS": heads.spec.taps}
        rule, inverse_perm = self._rule_argument(inputs, heads, pieces, out), inverse_perm if chained else None
        if shape.prefill:
            self._run_chunks(defines, rule, heads, shape.tokens)
        self._launcher.launch(
            "delta_decode",
            defines,
            (gpu.sms * (2 if gpu.fits_two_kernels and not chained else 1), 1),
            256,
            shared_bytes=gpu.chained_shared_bytes,
            overlap=not shape.prefill,  # It reads the state before it waits.
            rule=rule,
            segments=state.segments,
            segment_count=state.segment_count,
            lengths=state.lengths,
            inverse_perm=inverse_perm,
            purpose=shape.purpose,
            prefill=shape.prefill,
            draft_inputs=1 if shape.decoding else 2,
        )
        return Activations(out, ordered=inverse_perm is not None)

    def _run_chunks(self, defines: dict[str, int], rule: dict[str, Any], heads: DeltaHeads, tokens: int) -> None:
        launcher, state, key_heads = self._launcher, self._state, len(heads.shard.kv)
        sizes = [tokens * size for size in _chunk_bytes(heads)]
        parts = self._buffers.view(Region.WORKSPACE, torch.uint8, sum(sizes)).split_with_sizes(sizes)
        chunks = dict(zip(("queries_and_keys", "mixing", "decays"), parts, strict=True)) | {"key_heads": key_heads}
        grid = (key_heads, ceil_div(tokens, 32))
        launcher.launch("delta_chunks", defines, grid, 128, rule=rule, chunks=chunks, token_count=tokens)
        launcher.launch(
            "delta_scan",
            defines,
            (launcher.gpu.sms, 1),
            2 * heads.spec.value_dim,
            shared_bytes=launcher.gpu.shared_bytes,
            rule=rule,
            chunks=chunks,
            segments=state.segments,
            segment_count=state.segment_count,
        )

    def _rule_argument(
        self, inputs: DeltaInputs, heads: DeltaHeads, pieces: Sequence[StatePieces], out: Tensor
    ) -> dict[str, Any]:
        strides = ("query_stride", "key_stride", "value_stride", "gate_stride", "beta_stride", "step_stride")
        return {
            **dict(zip(("matrices", "windows", "rings"), map(state_argument, pieces), strict=True)),
            **inputs._asdict(),
            **{name: each.stride(0) for name, each in zip(strides, inputs, strict=True)},
            "taps": heads.taps,
            "decay_rates": heads.decay_rates,
            "step_biases": heads.step_biases,
            "gain": heads.gain,
            "tokens": self._state.tokens,
            "origins": self._state.origins,
            "snapshot_at": self._state.snapshot_at,
            "out": out,
            "heads": len(heads.shard.queries),
            "group": heads.shard.group,
            "skew": heads.shard.skew,
            "eps": heads.eps,
        }


def _chunk_bytes(heads: DeltaHeads) -> list[int]:
    """For one token, of each part of `Chunks`."""
    count = len(heads.shard.queries)
    return [4 * len(heads.shard.kv) * heads.spec.key_dim, 4 * count * _CHUNK_TOKENS, 16 * count]
