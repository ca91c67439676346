"""One matmul of a step: its packed weight, the copies of it, and its adapters."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from oarlock.kernels.cuda.matmul.planner import choose_kernel, choose_matrix
from oarlock.kernels.operands import Matmul, MatmulInput, Matrix
from oarlock.kernels.state import StepShape
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.linear import Linear, fuse
from oarlock.models.layers.lora import LoraSlots
from oarlock.models.layers.self_draft import DraftFormat, draft_bytes, pack_draft
from oarlock.weights.formats.decode_copies import make_copy
from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.formats.lora import Adapter


class Projection:
    def __init__(
        self,
        context: RankContext,
        parts: Sequence[Linear],
        row_order: Tensor | None = None,
        *,
        gated: bool = False,
        sorted_input: bool = False,
        max_tokens: int | None = None,
        draft_format: DraftFormat = "int4",
    ) -> None:
        """`parts`, `row_order` and `sorted_input` are those of `fuse`."""
        settings = context.settings
        self._ops = context.ops
        self._gated = gated
        self._draft_format, self._exact = draft_format, any(part.exact for part in parts)
        self.role = "+".join(part.name.rpartition(".")[2] for part in parts)

        weight, bias = fuse(parts, row_order, sorted_input)
        pack = partial(self._ops.pack, bias=bias, tokens=max_tokens or context.limits.tokens)
        self.matrix = pack(weight)
        self.copy: Matrix | None = None  # For decode steps.
        self.draft: Matrix | None = None
        self._lora: LoraSlots | None = None
        if settings.decode_weights and isinstance(weight, DenseWeight) and not self._exact:
            self.copy = pack(make_copy(weight.values, settings.decode_weights))
        if settings.adapter_slots and any(part.adaptable for part in parts):
            column_order = parts[0].column_order if sorted_input else self.matrix.order
            self._lora = LoraSlots(context, parts, self.matrix, row_order, column_order)

    def __call__(self, x: MatmulInput, step: StepShape, out: Tensor) -> None:
        self._ops.matmul(x, self.matmul(step), out)

    def matmul(self, step: StepShape) -> Matmul:
        matrix = choose_matrix(self.matrix, self.copy, self.draft, step)
        kernel = choose_kernel(matrix, self._gated, step.tokens, self._ops.kernels)
        return Matmul(matrix, kernel, self._lora.pool if self._lora and step.adapters else None)

    @property
    def draft_bytes(self) -> int:
        """What `add_draft` takes."""
        return 0 if self._exact else draft_bytes(self.matrix, self._draft_format)

    def add_draft(self) -> None:
        if self.draft_bytes and not self.draft:
            self.draft = pack_draft(self._ops, self.matrix, self._draft_format)

    @property
    def adapter_bytes(self) -> int:
        return self._lora.nbytes if self._lora else 0

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        if self._lora:
            self._lora.load(slot, adapter)
