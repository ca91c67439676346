"""The interface between the decoder and a back end. Every operation writes into tensors that it is given."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from oarlock.kernels.operands import Activations, Change, Heads, KvPages, Matrix, Norm, Product, ProductKernel, Qkv
from oarlock.kernels.state import DeviceState, Masks, Purpose, StepShape
from oarlock.models.spec import Activation
from oarlock.weights.formats.corrected import CorrectedWeight
from oarlock.weights.formats.weight import Weight


class Backend(Protocol):
    dtype: torch.dtype  # Of activations.
    kernels: frozenset[ProductKernel]  # Those that the planner may pick.
    state: DeviceState
    peer_tokens: int  # Up to so many, add_norm can be the all-reduce too.

    # While loading. These reserve the scratch memory that the operations will need.

    def pack(self, weight: Weight | CorrectedWeight, bias: Tensor | None, tokens: int) -> Matrix:
        """`tokens` is the most that a product with it will have."""

    def unpack(self, matrix: Matrix) -> Tensor:
        """Its values, with the columns in stored order."""

    def expect_adapters(self, slots: int, width: int) -> None: ...

    def expect_attention(self, heads: Heads) -> None: ...

    def expect_sampling(self, vocab_size: int) -> None: ...

    def expect_pool(self, pool: Sequence[KvPages]) -> None: ...

    def compile_for(self, work: Callable[[], None]) -> None:
        """Gets ready all that `work` will launch. It may call `work`, whose results then mean nothing."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A cheap way to repeat `work`, which must depend on nothing but device memory."""

    # In a step.

    def begin_step(self, shape: StepShape) -> None:
        """Fills state.tokens and state.logit_tokens from state.rows."""

    def embed(self, table: Matrix, first_row: int, scale: float, out: Tensor) -> None:
        """out[t] = scale * table[token t's id - first_row], or zeros where there is no such row."""

    def gather_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        """out[i] = table[indices[i]], or zeros for a negative index."""

    def add_norm(self, residual: Tensor, change: Change | None, norm: Norm | None, out: Tensor) -> Activations:
        """Changes the residual, and returns its RMSNorm in `out`; without a norm, the residual itself."""

    def product(self, x: Activations, product: Product, out: Tensor) -> None:
        """out = x @ (matrix + each token's adapter).T + bias, in float32 if `out` is."""

    def gated_product(self, x: Activations, product: Product, activation: Activation, out: Tensor) -> None:
        """out = activation(gate) * up, for a gated matrix."""

    def product_add_norm(
        self, x: Activations, product: Product, residual: Tensor, norm: Norm, out: Tensor
    ) -> Activations:
        """A product whose result goes through add_norm."""

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        """out = activation(gate) * up. The inputs are [tokens, pieces, PIECE], with pieces equally far apart."""

    def attend(
        self, qkv: Qkv, heads: Heads, pages: KvPages, shape: StepShape, places: Tensor | None, out: Tensor
    ) -> Activations:
        """Norms and rotates, appends keys and values to their pages, and attends. It may overwrite the queries."""

    def sample(self, logits: Tensor, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        """Fills state.results, and appends each drawn token to its slot's history."""

    def redraw(self, logits: Tensor, token_limit: int, softcap: float | None, masks: Masks) -> None:
        """After `sample` of the same logits: replaces the result and the token of each row that has a mask."""

    def adopt(self, rows: int) -> None:
        """Replaces each constrained slot's drawn token with the one in the first `rows` of state.results."""

    def nominate(self, logits: Tensor, first_id: int, widest: int, token_limit: int, softcap: float | None) -> Tensor:
        """A few float32 words for each row of one rank's logits. No rank has more than `widest` of those."""

    def elect(self, nominations: Tensor) -> None:
        """Does as `sample` from [ranks, rows, words], if no row has a filter, lists logprobs or is scored."""

    def look_up(self) -> None:
        """Guesses each row's next tokens as those after the longest, latest earlier match of its last ones."""

    def repeat_guess(self, guess: Callable[[], None]) -> None:
        """Calls `guess`, and again while some row has room for more and the rows' confidence is above the floor."""

    def accept(self) -> None:
        """Ends a round: each slot advances past its right guesses, and results after a wrong one are dropped."""
