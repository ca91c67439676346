"""Attention over pages, one segment at a time."""

from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from oarlock.core.plan import PAGE_TOKENS
from oarlock.kernels.operands import Heads, KvPages, Qkv
from oarlock.kernels.state import ANGLE_ROW, IS_ALTERNATE, KV_INDEX, POSITION, SLOT_INDEX, DeviceState
from oarlock.weights.formats.codes import to_e4m3

_QUERIES_AT_ONCE = 256  # Bounds the memory that scores take.


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], gain, eps)


def kv_indices(state: DeviceState, slot: int, positions: Tensor) -> Tensor:
    return slot * state.table_width * PAGE_TOKENS + positions


def append_kv(state: DeviceState, qkv: Qkv, heads: Heads, pages: KvPages) -> None:
    if qkv.keys is None or qkv.values is None:
        return
    (real,) = (state.tokens[: len(qkv.keys), SLOT_INDEX] >= 0).nonzero(as_tuple=True)
    spec, tokens = heads.spec, state.tokens[real]
    squares = None if qkv.mean_squares is None else qkv.mean_squares[real, 1]
    keys = qkv.keys[real].unflatten(1, (-1, spec.key_dim))
    keys = _norm_and_rotate(keys, heads.key_gain, squares, heads, heads.angles[tokens[:, ANGLE_ROW]])
    values = qkv.values[real].unflatten(1, (-1, spec.value_dim))
    values = rms_norm(values, None, heads.eps) if spec.value_norm else values
    page, row = pages.places(tokens[:, KV_INDEX])
    for part, new in zip(pages[:2], (keys / heads.kv_scales[0], values / heads.kv_scales[1]), strict=True):
        part[:, page, row] = (new if part.dtype == new.dtype else to_e4m3(new)).transpose(0, 1)


def attend(state: DeviceState, qkv: Qkv, heads: Heads, pages: KvPages, out: Tensor) -> None:
    spec, tokens = heads.spec, state.tokens[: len(out)]
    (real,) = (tokens[:, SLOT_INDEX] >= 0).nonzero(as_tuple=True)
    tokens = tokens[real]
    angles = heads.angles[tokens[:, ANGLE_ROW]]
    squares = None if qkv.mean_squares is None else qkv.mean_squares[real, 0]
    queries = qkv.queries[real].unflatten(1, (len(heads.shard.queries), -1))
    queries, gates = queries[..., : spec.key_dim], queries[..., spec.key_dim :]
    queries = _norm_and_rotate(queries, heads.query_gain, squares, heads, angles)
    if growth := heads.query_growth:
        queries *= 1 + growth.beta * (tokens[:, POSITION, None, None] // growth.period).log1p()
    append_kv(state, qkv, heads, pages)

    end = 0
    for (_, is_alternate), segment in groupby(tokens[:, [SLOT_INDEX, IS_ALTERNATE]].tolist()):
        start, end, at_once = end, end + len(list(segment)), 1 if is_alternate else _QUERIES_AT_ONCE
        for first in range(start, end, at_once):
            ours = slice(first, min(first + at_once, end))
            out[real[ours]] = _attend_segment(state, queries[ours], tokens[ours], heads, pages)
    if heads.gated:
        out[real] *= gates.flatten(1).sigmoid()


def _norm_and_rotate(x: Tensor, gain: Tensor | None, squares: Tensor | None, heads: Heads, angles: Tensor) -> Tensor:
    if gain is not None and squares is not None:
        x = x * (squares[:, None, None] + heads.eps).rsqrt() * gain
    elif gain is not None:
        x = rms_norm(x, gain, heads.eps)
    cosine, sine = angles[:, None].unbind(-1)
    half = cosine.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat((first * cosine - second * sine, second * cosine + first * sine, rest), dim=-1)


def _attend_segment(state: DeviceState, queries: Tensor, tokens: Tensor, heads: Heads, pages: KvPages) -> Tensor:
    positions = tokens[:, POSITION]
    spec, shard, end = heads.spec, heads.shard, int(positions[-1]) + 1
    window = spec.window or end
    seen = torch.arange(max(0, int(positions[0]) + 1 - window), end)
    indices = kv_indices(state, int(tokens[0, SLOT_INDEX]), seen)
    indices[-1] = tokens[-1, KV_INDEX]  # An alternate's is not in its page.
    page, row = pages.places(indices)
    keys, values = (part[:, page, row].float() for part in pages[:2])
    # Heads that other ranks hold are filled in with zeros, so that every KV head has a whole group.
    missing = (0, 0, shard.skew, len(keys) * shard.group - shard.skew - len(shard.queries))
    grouped = functional.pad(queries, missing).unflatten(1, (-1, shard.group))
    scores = torch.einsum("qhgd,hkd->hgqk", grouped * (spec.scale * heads.kv_scales[0]), keys)
    if spec.softcap:
        scores = spec.softcap * (scores / spec.softcap).tanh()
    distance = positions[:, None] - seen
    scores.masked_fill_((distance < (-end if spec.bidirectional else 0)) | (distance >= window), -torch.inf)
    if heads.sinks is not None:
        sinks = functional.pad(heads.sinks, missing[2:]).view(-1, shard.group, 1, 1)
        scores = torch.cat((scores, sinks.expand(-1, -1, len(queries), 1)), dim=-1)
    weights = scores.softmax(-1)[..., : len(seen)] * heads.kv_scales[1]
    mixed = torch.einsum("hgqk,hkd->qhgd", weights, values).flatten(1, 2)
    return mixed[:, shard.skew : shard.skew + len(shard.queries)].flatten(1)
