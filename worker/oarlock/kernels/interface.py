"""The interface between the decoder and a back end. Every operation writes into tensors that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from oarlock.kernels.operands import (
    Activations,
    DeltaHeads,
    DeltaInputs,
    ExpertCall,
    Experts,
    Heads,
    KvPages,
    LatentHeads,
    Matmul,
    MatmulInput,
    MatmulKernel,
    Matrix,
    Norm,
    Qkv,
    ResidualUpdate,
    StatePieces,
)
from oarlock.kernels.state import Carry, DeviceState, LogitsShard, Masks, Purpose, StepShape
from oarlock.models.blocks.block import Activation
from oarlock.weights.formats.corrected import CorrectedWeight
from oarlock.weights.formats.weight import Weight


class Ops(Protocol):
    """The maths of a forward pass."""

    dtype: torch.dtype  # Of activations.
    kernels: frozenset[MatmulKernel]  # Those that the planner may pick.
    peer_tokens: int  # Up to so many, add_norm can be the all-reduce too.

    # While loading. These reserve the scratch memory that the operations will need.

    def pack(self, weight: Weight | CorrectedWeight, bias: Tensor | None, tokens: int) -> Matrix:
        """`tokens` is the most that a matmul with it will have."""

    def unpack(self, matrix: Matrix) -> Tensor:
        """Its values, with the columns in stored order."""

    def reserve_lora(self, adapters: int, width: int) -> None: ...

    def reserve_attention(self, heads: Heads) -> None: ...

    def reserve_delta_rule(self, heads: DeltaHeads) -> None: ...

    def reserve_latent(self, heads: LatentHeads, context: int) -> None:
        """`context` is the longest that a sequence can have."""

    def reserve_experts(self, experts: Experts, hidden: int) -> None: ...

    # In a step.

    def begin_step(self, shape: StepShape) -> None:
        """Fills state.tokens and state.logit_tokens from state.segments."""

    def embed(self, table: Matrix, first_row: int, scale: float, out: Tensor) -> None:
        """out[t] = scale * table[token t's id - first_row], or zeros where there is no such row."""

    def gather_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        """out[i] = table[indices[i]], or zeros for a negative index."""

    def copy_rows(self, rows: Tensor, out: Tensor) -> None:
        """`out` may have any row stride."""

    def add_norm(self, residual: Tensor, update: ResidualUpdate | None, norm: Norm | None, out: Tensor) -> Activations:
        """Changes the residual, and returns its RMSNorm in `out`; without a norm, the residual itself."""

    def matmul(self, x: MatmulInput, matmul: Matmul, out: Tensor) -> None:
        """out = x @ (matrix + each token's adapter).T + bias, in float32 if `out` is."""

    def gated_matmul(self, x: MatmulInput, matmul: Matmul, activation: Activation, out: Tensor) -> None:
        """out = activation(gate) * up, for a gated matrix."""

    def matmul_add_norm(self, x: MatmulInput, matmul: Matmul, residual: Tensor, norm: Norm, out: Tensor) -> MatmulInput:
        """A matmul whose result goes through add_norm."""

    def experts(self, call: ExpertCall, out: Tensor) -> None:
        """Routes each token, and sums its experts in a fixed order."""

    def experts_add_norm(self, call: ExpertCall, residual: Tensor, norm: Norm, out: Tensor) -> MatmulInput:
        """The same, with the result going through add_norm."""

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        """out = activation(gate) * up. The inputs are [tokens, vec8s, VEC8], with vec8s equally far apart."""

    def mean_squares(self, queries: Tensor, keys: Tensor, totals: tuple[int, int], out: Tensor) -> None:
        """out[t] = the sums of queries[t]^2 and of keys[t]^2, divided by `totals`, in float32. Either may be empty."""

    def append_kv(self, qkv: Qkv, heads: Heads, pages: KvPages) -> None:
        """All that `attend` does before it attends."""

    def attend(
        self, qkv: Qkv, heads: Heads, pages: KvPages, shape: StepShape, inverse_perm: Tensor | None, out: Tensor
    ) -> Activations:
        """Norms and rotates, appends keys and values to their pages, and attends. It may overwrite the queries."""

    def delta_rule(
        self,
        inputs: DeltaInputs,
        heads: DeltaHeads,
        pieces: Sequence[StatePieces],
        shape: StepShape,
        inverse_perm: Tensor | None,
        out: Tensor,
    ) -> Activations:
        """Gated DeltaNet, from its convolution to its norm. It keeps each slot's state, and writes its snapshots."""

    def append_latent(self, compressed: Tensor, heads: LatentHeads, pages: KvPages, queries: Tensor | None) -> None:
        """A row ends with a latent and a key, which go to their pages. One that begins with a compressed query has that
        normed into `queries`."""

    def attend_latent(
        self, queries: Tensor, heads: LatentHeads, kv_b: Matmul, pages: KvPages, shape: StepShape, out: Tensor
    ) -> None:
        """After `append_latent`. `kv_b` is a dense weight. It may overwrite the queries."""


class Sampler(Protocol):
    def reserve(self, vocab_size: int, ranks: int) -> None: ...

    def sample(self, logits: Tensor, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        """Fills state.results, and appends each drawn token to its slot's history. It caps the logits in place."""

    def sample_shard(self, shard: LogitsShard, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        """The same on every rank, by two small exchanges. With top-p, it takes a top-k of up to LISTED_TOP_K."""

    def resample(self, logits: Tensor, token_limit: int, masks: Masks) -> None:
        """After `sample` of the same logits: replaces the result and the token of each row that has a mask."""

    def sync_tokens(self, rows: int) -> None:
        """Replaces each constrained slot's drawn token with the one in the first `rows` of state.results."""


class Speculation(Protocol):
    def bind_kv_cache(self, pool: Sequence[KvPages]) -> None: ...

    def ngram_lookup(self) -> None:
        """Drafts each segment's next tokens as those after the longest, latest earlier match of its last ones."""

    def draft_loop(self, draft_step: Callable[[], None]) -> None:
        """Calls `draft_step`, and again while some segment has room for more and the confidence is above the floor."""

    def carry_hidden(self, rows: Tensor, carried: Tensor, carry: Carry) -> None:
        """`rows` are by token, and `carried` by slot."""

    def accept(self) -> None:
        """Ends a verify step: each slot advances past its accepted draft tokens, and later results are dropped."""


class Graphs(Protocol):
    def compile_for(self, work: Callable[[], None]) -> None:
        """Gets ready all that `work` will launch. It may call `work`, whose results then mean nothing."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A cheap way to repeat `work`, which must depend on nothing but device memory."""


@dataclass(frozen=True, slots=True)
class Backend:
    state: DeviceState
    ops: Ops
    sampler: Sampler
    speculation: Speculation
    graphs: Graphs
