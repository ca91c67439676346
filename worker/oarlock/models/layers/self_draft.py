"""The smaller copy of a packed weight that a model drafts tokens from."""

from dataclasses import replace
from typing import Literal

from oarlock.kernels.interface import Ops
from oarlock.kernels.operands import Matrix
from oarlock.weights.formats.decode_copies import DRAFT_BITS, FP8_COPY_BITS, make_copy, make_draft

DraftFormat = Literal["int4", "fp8"]


def draft_bytes(exact: Matrix, kind: DraftFormat) -> int:
    """Zero for a weight that is already as small, and so is its own draft."""
    if exact.packed if kind == "fp8" else exact.tiled:
        return 0
    return int(exact.rows * exact.columns * (FP8_COPY_BITS if kind == "fp8" else DRAFT_BITS) / 8)


def pack_draft(ops: Ops, exact: Matrix, kind: DraftFormat) -> Matrix:
    values = ops.unpack(exact)
    draft = ops.pack(make_copy(values, "fp8") if kind == "fp8" else make_draft(values), None, tokens=0)
    return replace(draft, bias=exact.bias, order=exact.order, inverse_perm=exact.inverse_perm)
