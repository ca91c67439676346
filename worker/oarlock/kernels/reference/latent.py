"""Latent attention as it is defined: every context is expanded into each head's keys and values."""

from itertools import groupby

import torch
from torch import Tensor

from oarlock.kernels.operands import KvPages, LatentHeads, Matmul
from oarlock.kernels.reference.attention import kv_indices, rms_norm
from oarlock.kernels.state import ADAPTER, ANGLE_ROW, IS_ALTERNATE, KV_INDEX, POSITION, SLOT_INDEX, DeviceState
from oarlock.weights.formats.codes import to_e4m3

_QUERIES_AT_ONCE = 256  # Bounds the memory that scores take.


def append_latent(
    state: DeviceState, compressed: Tensor, heads: LatentHeads, pages: KvPages, queries: Tensor | None
) -> None:
    spec, tokens = heads.spec, state.tokens[: len(compressed)]
    if queries is not None:
        queries.copy_(rms_norm(compressed[:, : queries.shape[1]], heads.query_gain, spec.eps))
    real = tokens[:, SLOT_INDEX] >= 0
    latents, keys = (
        compressed[real, -spec.latent_dim - spec.rope_dim : -spec.rope_dim],
        compressed[real, -spec.rope_dim :],
    )
    both = _rotated(keys, heads.angles[tokens[real, ANGLE_ROW]]), rms_norm(latents, heads.latent_gain, spec.eps)
    page, row = pages.places(tokens[real, KV_INDEX])
    for part, new in zip((pages.keys, pages.values), both, strict=True):
        part[0, page, row] = new if part.dtype == new.dtype else to_e4m3(new)


def attend_latent(
    state: DeviceState, queries: Tensor, heads: LatentHeads, kv_b: Matmul, pages: KvPages, out: Tensor
) -> None:
    tokens, end = state.tokens[: len(out)], 0
    for (slot, is_alternate), run in groupby(tokens[:, [SLOT_INDEX, IS_ALTERNATE]].tolist()):
        start, end, at_once = end, end + len(list(run)), 1 if is_alternate else _QUERIES_AT_ONCE
        for first in range(start, end, at_once) if slot >= 0 else ():
            ours = slice(first, min(first + at_once, end))
            out[ours] = _attend_segment(state, queries[ours], tokens[ours], heads, kv_b, pages)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), (cosine, sine) = x.chunk(2, dim=-1), angles.unbind(-1)
    return torch.cat((first * cosine - second * sine, second * cosine + first * sine), dim=-1)


def _attend_segment(
    state: DeviceState, queries: Tensor, tokens: Tensor, heads: LatentHeads, kv_b: Matmul, pages: KvPages
) -> Tensor:
    spec, (matrix, _, lora), adapter = heads.spec, kv_b, int(tokens[0, ADAPTER])
    seen = torch.arange(int(tokens[-1, POSITION]) + 1)
    indices = kv_indices(state, int(tokens[0, SLOT_INDEX]), seen)
    indices[-1] = tokens[-1, KV_INDEX]  # An alternate's is not in its page.
    page, row = pages.places(indices)
    rotary_keys, latents = pages.keys[0, page, row].float(), pages.values[0, page, row].float()
    weight = matrix.data
    if lora and adapter >= 0:
        weight = weight + lora.lora_b[:, adapter] @ lora.lora_a[adapter, :, : spec.latent_dim]
    expanded = (latents @ weight.T).unflatten(1, (heads.count, -1))
    keys, values = expanded[..., : spec.nope_dim], expanded[..., spec.nope_dim :]
    queries = queries.unflatten(1, (heads.count, -1))
    rotary = _rotated(queries[..., : spec.rope_dim], heads.angles[tokens[:, ANGLE_ROW], None])
    scores = torch.einsum("qhd,khd->hqk", queries[..., spec.rope_dim :], keys) + (rotary @ rotary_keys.T).transpose(
        0, 1
    )
    weights = (scores * spec.scale).masked_fill_(tokens[:, POSITION, None] < seen, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)
