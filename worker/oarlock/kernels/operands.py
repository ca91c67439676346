"""What a back end's operations work on."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from torch import Tensor

from oarlock.core.cache import PAGE_TOKENS
from oarlock.models.blocks.attention import AttentionSpec, QueryGrowth
from oarlock.models.blocks.block import Activation
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.blocks.latent import LatentAttentionSpec
from oarlock.models.sharding import HeadShard
from oarlock.weights.formats.quantized import Fp8Activations

VEC8 = 8  # Elements that a thread moves at once. Activations are padded to a multiple of it.


class MatmulKernel(Enum):
    SMALL_GEMM = "small_gemm"  # Streams the weights past a few tokens. Up to 8 of them take gemv.
    GEMM = "gemm"  # wgmma, for which packed weights are decoded in registers.
    CUBLAS = "cuBLAS"  # After unpacking, if need be.
    CUBLAS_FP8 = "cuBLASLt FP8"  # Rounds the activations too,
    GEMM_FP8 = "gemm FP8"  # as does this, which takes no scales by block.

    @property
    def rounds_activations(self) -> bool:
        return self in (MatmulKernel.CUBLAS_FP8, MatmulKernel.GEMM_FP8)

    @property
    def is_gemm(self) -> bool:
        return self in (MatmulKernel.GEMM, MatmulKernel.GEMM_FP8)


class Decoding(NamedTuple):
    """Picks a decoder in csrc/matmul/decoders.cuh."""

    code: str = "DENSE"
    group: int = 64
    scales: str = "NO_SCALES"
    origin: str = "CENTERED"


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """A weight in a back end's own layout. In a *gated* one, 8 gate rows alternate with their 8 up rows."""

    data: Tensor
    rows: int
    columns: int  # Of its input, padded to whole vec8s; in stored order for an act-order weight.
    bias: Tensor | None = None  # float32
    decoding: Decoding = Decoding()  # noqa: RUF009
    side: Tensor | None = None
    table: Tensor | None = None
    row_scales: Tensor | None = None
    column_offset: int = 0
    order: Tensor | None = None  # The input column that each stored one takes, or -1.
    inverse_perm: Tensor | None = None  # The inverse, where there is no -1: a kernel can then write the input in order.
    activations: Fp8Activations | None = None  # Set where FP8 tensor cores can take this weight,
    fp8_scales: Tensor | None = None  # with these: float32 [1 or groups, rows].

    @property
    def packed(self) -> bool:
        return self.decoding.code != "DENSE"

    @property
    def tiled(self) -> bool:
        """Its codes are in the order of use, and not row-major."""
        return self.data.ndim == 3

    @property
    def step_bytes(self) -> int:
        """What gemv reads."""
        return sum(tensor.nbytes for tensor in (self.data, self.side, self.row_scales) if tensor is not None)

    @property
    def nbytes(self) -> int:
        return self.step_bytes + (0 if self.fp8_scales is None else self.fp8_scales.nbytes)


class LoraPool(NamedTuple):
    """The adapters of one matmul. Each has an equal share of the middle dimension."""

    lora_a: Tensor  # [adapters, width, the matrix's columns]
    lora_b: Tensor  # [the matrix's rows, adapters, width]
    ranks: Tensor  # int32 [adapters]: how much of the width is in use, in whole vec8s. The rest is zero.


class Matmul(NamedTuple):
    matrix: Matrix
    kernel: MatmulKernel
    lora: LoraPool | None = None


@dataclass(frozen=True, slots=True)
class Norm:
    gain: Tensor  # float32 [width]. For add_norm, [n, width] stacks n norms, and their values are [n, tokens, width].
    eps: float
    peak: float  # The largest magnitude in `gain`.
    inverse_perm: Tensor | None = None  # That of the one matrix that reads the result.


class ResidualUpdate(NamedTuple):
    """residual = (residual + RMSNorm(delta)) * scale, where the norm is optional."""

    delta: Tensor
    norm: Norm | None = None
    scale: float = 1.0
    exchanged: bool = False  # The delta comes from an all-reduce, and not straight from a kernel.
    partial: bool = False  # It is this rank's part, still to be summed over the ranks.
    branch_norm: Norm | None = None  # The delta is a stack, which stands for the sum of its norms.


class Activations(NamedTuple):
    values: Tensor
    ordered: bool = False  # The columns are already in the matrix's stored order.
    scales: Tensor | None = None  # The values are E4M3, with these: [tokens], or [groups of columns, tokens].


class DeferredNorm(NamedTuple):
    """An RMSNorm that still lacks its division. It has no `values`, so whatever reads it must finish it."""

    undivided: Activations
    squares: Tensor  # Partial sums, from which gemv and small_gemm divide their outputs.
    norm: Norm


MatmulInput = Activations | DeferredNorm


@dataclass(frozen=True, slots=True, eq=False)
class Routing:
    """How a token's logits pick its experts and weigh them. A tie goes to the lower id."""

    experts: int  # On all ranks.
    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    renormalize: bool  # The picked scores are divided by their sum.
    scale: float = 1.0  # Of the routed experts alone.
    groups: int = 1
    top_groups: int = 1  # Only the experts of so many groups can be picked.
    group_top: int = 1  # A group's score is the sum of its best one or two.
    bias: Tensor | None = None  # float32 [experts]. It is added to the scores to pick, and not to weigh.
    expert_scales: Tensor | None = None  # float32 [experts], applied after renormalizing.


class Clamp(NamedTuple):
    """g * sigmoid(alpha * g) * (u + 1), where g is the gate cut off at the limit, and u is up within +-limit."""

    limit: float
    alpha: float


@dataclass(frozen=True, slots=True, eq=False)
class Experts:
    """One layer's experts on one rank. Each matrix stacks theirs along its rows: the held ones, then the shared."""

    routing: Routing
    held: range  # The ids of the routed experts that this rank has, whole or a slice of each.
    shared: int  # How many every token takes besides its picks.
    gate_up: Matrix  # Gated.
    down: Matrix  # Each expert has the hidden size in rows, padded with zeros to a multiple of 16.
    activation: Activation
    clamp: Clamp | None = None  # In place of the activation.
    orders: Tensor | None = None  # int32 [count, gate_up.columns]: each expert's `Matrix.order`.

    @property
    def count(self) -> int:
        return len(self.held) + self.shared

    @property
    def width(self) -> int:
        return self.gate_up.rows // self.count // 2

    @property
    def slots(self) -> int:
        """How many experts a token takes, on all ranks."""
        return self.routing.top_k + self.shared

    @property
    def step_bytes(self) -> int:
        """What one token reads on average."""
        taken = self.routing.top_k * len(self.held) / self.routing.experts + self.shared
        return round((self.gate_up.step_bytes + self.down.step_bytes) * taken / self.count)


class ExpertCall(NamedTuple):
    """The sum of weight * expert(x) over the held picks, plus sigmoid(shared_gate) * (shared experts + addend).

    It is zero for a padding row.
    """

    x: MatmulInput
    logits: Tensor  # float32 [tokens, at least the experts], with any row stride.
    experts: Experts
    addend: Tensor | None = None  # [tokens, hidden]. It may be the output.
    shared_gate: Tensor | None = None  # float32 [tokens, 1], with any row stride.


@dataclass(frozen=True, slots=True)
class Heads:
    """One layer's attention on one rank."""

    spec: AttentionSpec
    shard: HeadShard
    angles: Tensor  # float32 [angle rows, pairing_dim / 2, (cosine, sine)]
    eps: float = 0.0
    query_gain: Tensor | None = None  # float32 weights of an RMSNorm: [dim] over each head, [heads, dim] across them.
    key_gain: Tensor | None = None
    sinks: Tensor | None = None  # float32 [query heads]: one more score in each softmax, whose value is zero.
    gated: bool = False  # Each head's query is followed by a gate, whose sigmoid multiplies that head's output.
    query_growth: QueryGrowth | None = None
    kv_scales: tuple[float, float] = (1.0, 1.0)  # FP8 pages hold keys and values divided by these.


@dataclass(frozen=True, slots=True)
class LatentHeads:
    """One layer's latent attention on one rank. Its pages have one head: the rotary key, and the latent as the value.

    A head's query has its rotary elements first. There and in the key, element i pairs with i + rope_dim / 2.
    """

    spec: LatentAttentionSpec
    count: int
    angles: Tensor
    latent_gain: Tensor  # float32
    query_gain: Tensor | None = None


class Qkv(NamedTuple):
    """Each is [tokens, heads * dim] with any row stride: slices of one packed tensor, or three of their own."""

    queries: Tensor
    keys: Tensor | None = None  # None in a layer that reads an earlier layer's pages.
    values: Tensor | None = None
    mean_squares: Tensor | None = None  # For norms across heads: Ops.mean_squares, summed over the ranks.


class KvPages(NamedTuple):
    """One layer's. Position r of a head's page is row `head * head_rows + page * page_rows + r`."""

    keys: Tensor  # [kv_heads, pages, PAGE_TOKENS, dim], as are the values. The first two strides are whole rows.
    values: Tensor
    table: Tensor  # int32 [slots + 1, width]. A token's KV index counts positions through all of it.

    @property
    def head_rows(self) -> int:
        return self.keys.stride(0) // self.keys.shape[3]

    @property
    def page_rows(self) -> int:
        return self.keys.stride(1) // self.keys.shape[3]

    @property
    def key_rows(self) -> Tensor:
        return _as_rows(self.keys)

    @property
    def value_rows(self) -> Tensor:
        return _as_rows(self.values)

    def places(self, kv_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Their pages, and where in those they are."""
        return self.table.flatten()[kv_indices // PAGE_TOKENS], kv_indices % PAGE_TOKENS


def _as_rows(part: Tensor) -> Tensor:
    """[rows, dim], with whatever lies between the layer's own."""
    heads, pages, _, dim = part.shape
    rows = ((heads - 1) * part.stride(0) + (pages - 1) * part.stride(1)) // dim + PAGE_TOKENS
    return part.as_strided((rows, dim), (dim, 1))


@dataclass(frozen=True, slots=True)
class DeltaHeads:
    """One layer's Gated DeltaNet on one rank. Its heads are its value heads."""

    spec: DeltaNetSpec
    shard: HeadShard
    taps: Tensor  # [heads, taps, a head's channels], the oldest tap first.
    decay_rates: Tensor  # float32 [heads], as are the biases.
    step_biases: Tensor
    gain: Tensor  # float32 [value_dim], of the gated norm.
    eps: float


class DeltaInputs(NamedTuple):
    """A row for each token, with any stride. Queries and keys are by key head, and the others by value head."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor
    betas: Tensor  # One for each head, as are the steps.
    steps: Tensor


class StatePieces(NamedTuple):
    """One part of one layer's recurrent state, for every slot."""

    pool: Tensor  # uint8 [pages, page bytes]
    table: Tensor  # int32 [slots, pages], with any row stride
    snapshot_column: int  # The pages for a slot's next snapshot are so much further along its row.
    first: int  # The pages begin with so many pieces of other layers.
    piece_bytes: int

    def piece(self, slot: int, index: int, snapshot: bool = False) -> Tensor:
        column, within = divmod(self.first + index, self.pool.shape[1] // self.piece_bytes)
        page = int(self.table[slot, column + snapshot * self.snapshot_column])
        return self.pool[page, within * self.piece_bytes : (within + 1) * self.piece_bytes]


def state_argument(pieces: StatePieces) -> dict[str, Tensor | int]:
    """The struct of csrc/common/state.cuh."""
    page_bytes = pieces.pool.shape[1]
    derived = {"table_stride": pieces.table.stride(0), "per_page": page_bytes // pieces.piece_bytes}
    return pieces._asdict() | derived | {"page_bytes": page_bytes}
