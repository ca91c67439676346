"""The interface between the decoder and a back end. Every operation writes into tensors that it is given."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from oarlock.core.sharding import HeadShard
from oarlock.core.spec import Activation, AttentionSpec
from oarlock.formats.weight import Weight
from oarlock.kernels.state import DenseBatch, DeviceState, StepShape

PIECE = 8  # Elements that a thread moves at once. Activations are padded to a multiple of it.
VECTOR_TOKENS = 32  # The most that the vector product takes at once, and so how far batch invariance reaches.


class ProductKernel(Enum):
    VECTOR = "vector"  # Streams the weights past a few tokens.
    MATRIX = "matrix"  # Decodes packed weights in registers for Hopper's tensor cores.
    LIBRARY = "library"  # cuBLAS, after unpacking if need be.


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight in a back end's own layout. In a *gated* one, 8 gate rows alternate with their 8 up rows."""

    data: Tensor
    rows: int
    bias: Tensor | None  # float32
    packing: Hashable = None  # None for plain row-major elements.
    lead: int = 0


@dataclass(frozen=True, slots=True)
class Norm:
    gain: Tensor  # float32
    eps: float
    peak: float  # The largest magnitude in `gain`.


class Activations(NamedTuple):
    """A product's input. With `squares`, the division of `norm` is still to do, and only a vector product can."""

    values: Tensor
    squares: Tensor | None = None
    norm: Norm | None = None


@dataclass(frozen=True, slots=True)
class Heads:
    """One layer's attention on one rank."""

    spec: AttentionSpec
    shard: HeadShard
    angles: Tensor  # float32 [positions, pairing_dim / 2, (cosine, sine)]
    eps: float = 0.0
    query_gain: Tensor | None = None  # float32 weights of an RMSNorm over each head.
    key_gain: Tensor | None = None
    norm_values: bool = False


class Qkv(NamedTuple):
    """Each is [tokens, heads * dim] with any row stride: slices of one packed tensor, or three of their own."""

    queries: Tensor
    keys: Tensor
    values: Tensor


class KvPages(NamedTuple):
    """Each is [kv_heads, pool tokens, dim], so that a run of consecutive pages is a slice."""

    keys: Tensor
    values: Tensor


class Backend(Protocol):
    dtype: torch.dtype  # Of activations and the KV pool.
    has_matrix_kernel: bool
    state: DeviceState

    def pack(self, weight: Weight, bias: Tensor | None) -> Matrix: ...

    def compile_for(self, work: Callable[[], None]) -> None:
        """Gets ready all that `work` will launch. It may call `work`, whose results then mean nothing."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A cheap way to repeat `work`, which must depend on nothing but device memory."""

    def begin_step(self, shape: StepShape) -> None:
        """Fills state.tokens and state.logit_tokens from state.rows, and advances state.lengths."""

    def gather_rows(self, table: Tensor, indices: Tensor, first_row: int, out: Tensor) -> None:
        """out[i] = table[indices[i] - first_row], or zeros where there is no such row."""

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        """residual += delta; out = RMSNorm(residual)."""

    def product(self, x: Activations, matrix: Matrix, kernel: ProductKernel, out: Tensor) -> None:
        """out = x @ matrix.T + bias, in float32 if `out` is."""

    def gated_product(
        self, x: Activations, matrix: Matrix, kernel: ProductKernel, activation: Activation, out: Tensor
    ) -> None:
        """out = activation(gate) * up, for a gated matrix."""

    def product_add_norm(self, x: Tensor, matrix: Matrix, residual: Tensor, norm: Norm, out: Tensor) -> Activations:
        """A vector product whose result goes through add_norm."""

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        """out = activation(gate) * up. The inputs are [tokens, pieces, PIECE] with equal strides."""

    def prepare_qkv(self, qkv: Qkv, heads: Heads, pages: KvPages) -> None:
        """Norms and rotates the queries in place, and likewise the keys and values on the way to their pages."""

    def paged_attention(self, qkv: Qkv, heads: Heads, pages: KvPages, prepare: bool, out: Tensor) -> None:
        """For the first len(out) tokens. `prepare` does prepare_qkv's work too; no row may then have two tokens."""

    def dense_attention(self, queries: Tensor, kv: KvPages, batch: DenseBatch, scale: float, out: Tensor) -> None:
        """Causal, with each row's queries at the end of its keys. queries and out are [tokens, heads, dim]."""

    def sample(self, logits: Tensor, token_limit: int) -> None:
        """Fills state.results, and appends each drawn token to its slot's history."""
