"""Every operation in plain torch. It computes in float32, and holds weights dequantized."""

from collections.abc import Callable
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from oarlock.core.plan import PAGE_TOKENS
from oarlock.core.spec import Activation
from oarlock.formats.weight import Weight
from oarlock.kernels.backend import PIECE, Activations, Heads, KvPages, Matrix, Norm, ProductKernel, Qkv
from oarlock.kernels.reference.sampling import sample_row
from oarlock.kernels.state import DenseBatch, DeviceState, StepShape


def _rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], gain, eps)


def _norm_and_rotate(x: Tensor, gain: Tensor | None, heads: Heads, positions: Tensor) -> Tensor:
    x = x.unflatten(1, (-1, heads.spec.key_dim))
    if gain is not None:
        x = _rms_norm(x, gain, heads.eps)
    cosine, sine = heads.angles[positions, None].unbind(-1)
    half = cosine.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat((first * cosine - second * sine, second * cosine + first * sine, rest), dim=-1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """queries [count, heads, dim] are the last `count` positions of keys and values [kv_heads, length, dim]."""
    count, length = len(queries), keys.shape[1]
    visible = torch.ones(count, length, dtype=torch.bool, device=queries.device).tril(length - count)
    return functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
    )[0].transpose(0, 1)


class ReferenceBackend:
    dtype = torch.float32
    has_matrix_kernel = False

    def __init__(self, state: DeviceState) -> None:
        self.state = state

    def pack(self, weight: Weight, bias: Tensor | None) -> Matrix:
        return Matrix(weight.dequantize(self.dtype), weight.shape[0], None if bias is None else bias.float())

    def compile_for(self, work: Callable[[], None]) -> None:
        pass

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def begin_step(self, shape: StepShape) -> None:
        state = self.state
        state.tokens[: shape.tokens] = torch.tensor([0, -1, 0, -1])
        state.logit_tokens[: shape.logits] = -1
        for slot, start, count, logits, first_token, first_logits in state.rows[: int(state.row_count)].tolist():
            start = int(state.lengths[slot]) if start < 0 else start
            positions = torch.arange(start, start + count, device=state.words.device)
            kv_indices = state.page_table[slot, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
            columns = (state.history[slot, positions], torch.full_like(positions, slot), positions, kv_indices)
            end = first_token + count
            state.tokens[first_token:end] = torch.stack(columns, dim=1)
            state.logit_tokens[first_logits : first_logits + logits] = torch.arange(end - logits, end)
            state.lengths[slot] = start + count

    def gather_rows(self, table: Tensor, indices: Tensor, first_row: int, out: Tensor) -> None:
        rows = indices - first_row
        inside = rows.clamp(0, len(table) - 1)
        out.copy_(table[inside].where((rows == inside)[:, None], 0))

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        if delta is not None:
            residual += delta
        out.copy_(_rms_norm(residual, norm.gain, norm.eps))

    def product(self, x: Activations, matrix: Matrix, kernel: ProductKernel, out: Tensor) -> None:
        out.copy_(self._linear(x.values, matrix))

    def gated_product(
        self, x: Activations, matrix: Matrix, kernel: ProductKernel, activation: Activation, out: Tensor
    ) -> None:
        gate, up = self._linear(x.values, matrix).unflatten(1, (-1, 2, PIECE)).unbind(2)
        self.activate(gate, up, activation, out)

    def product_add_norm(self, x: Tensor, matrix: Matrix, residual: Tensor, norm: Norm, out: Tensor) -> Activations:
        self.add_norm(residual, self._linear(x, matrix), norm, out)
        return Activations(out)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        opened = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
        out.copy_((opened * up).flatten(1))

    def prepare_qkv(self, qkv: Qkv, heads: Heads, pages: KvPages) -> None:
        _, slots, positions, kv_indices = self.state.tokens[: len(qkv.queries)].unbind(1)
        real = int((slots >= 0).sum())  # Padding comes last.
        positions, kv_indices = positions[:real], kv_indices[:real]
        qkv.queries[:real] = _norm_and_rotate(qkv.queries[:real], heads.query_gain, heads, positions).flatten(1)
        values = qkv.values[:real].unflatten(1, (-1, heads.spec.value_dim))
        pages.keys[:, kv_indices] = _norm_and_rotate(qkv.keys[:real], heads.key_gain, heads, positions).transpose(0, 1)
        pages.values[:, kv_indices] = (_rms_norm(values, None, heads.eps) if heads.norm_values else values).transpose(
            0, 1
        )

    def paged_attention(self, qkv: Qkv, heads: Heads, pages: KvPages, prepare: bool, out: Tensor) -> None:
        if prepare:
            self.prepare_qkv(qkv, heads, pages)
        queries = qkv.queries.unflatten(1, (-1, heads.spec.key_dim))
        out = out.unflatten(1, (-1, heads.spec.value_dim))
        end = 0
        for slot, row in groupby(self.state.tokens[: len(out)].tolist(), key=lambda token: token[1]):
            tokens = list(row)
            start, end = end, end + len(tokens)
            if slot < 0:
                continue
            positions = torch.arange(tokens[-1][2] + 1, device=out.device)
            indices = self.state.page_table[slot, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
            for query_heads, kv_heads in heads.shard.even_runs(len(pages.keys)):
                keys, values = (part[kv_heads].index_select(1, indices) for part in pages)
                out[start:end, query_heads] = _attend(queries[start:end, query_heads], keys, values, heads.spec.scale)

    def dense_attention(self, queries: Tensor, kv: KvPages, batch: DenseBatch, scale: float, out: Tensor) -> None:
        bounds = pairwise(batch.query_starts.tolist())
        for (start, end), first, length in zip(
            bounds, batch.key_starts.tolist(), batch.key_lengths.tolist(), strict=False
        ):
            keys, values = (part[:, first : first + length] for part in kv)
            out[start:end] = _attend(queries[start:end], keys, values, scale)

    def sample(self, logits: Tensor, token_limit: int) -> None:
        for row, token_index in enumerate(self.state.logit_tokens[: len(logits)].tolist()):
            if token_index >= 0:
                _, slot, position, _ = self.state.tokens[token_index].tolist()
                sample_row(self.state, row, slot, position, logits[row], token_limit)

    @staticmethod
    def _linear(x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x[:, : matrix.data.shape[1]], matrix.data, matrix.bias)
