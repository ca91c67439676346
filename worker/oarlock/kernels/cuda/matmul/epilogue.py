"""What a matmul does with its sums. See csrc/matmul/epilogue.cuh."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.cuda.matmul.packing import TILE_ROWS
from oarlock.kernels.operands import DeferredNorm, Matrix, Norm
from oarlock.models.blocks.block import Activation


def squares_stride(width: int) -> int:
    """Room for one token's partial sums of squares."""
    return 4 * ceil_div(width, 4 * TILE_ROWS)


def activation_kind(activation: Activation) -> Literal["SILU", "GELU"]:
    return "SILU" if activation == "silu" else "GELU"


def _norm_argument(deferred: DeferredNorm | None) -> dict[str, Any] | None:
    if deferred is None:
        return None
    norm = deferred.norm
    return {"squares": deferred.squares, "width": len(norm.gain), "eps": norm.eps, "peak": norm.peak}


class Epilogue(NamedTuple):
    """gemv and small_gemm take all of it. gemm takes only the kind, and not ADD_NORM."""

    kind: Literal["STORE", "STORE_FLOAT", "SILU", "GELU", "CLAMPED", "ADD_NORM"]
    lora: dict[str, Any] | None = None
    input_norm: DeferredNorm | None = None  # Its division is applied to the sums.
    residual: Tensor | None = None  # These three are for ADD_NORM.
    norm: Norm | None = None
    next_squares: Tensor | None = None

    @property
    def defines(self) -> dict[str, Any]:
        return {"EPILOGUE": self.kind, "LORA": int(self.lora is not None)}

    def argument(self, out: Tensor, matrix: Matrix | None = None, scaled: bool = False) -> dict[str, Any]:
        """An `Outputs`. Sums of no matrix, or that are `scaled` already, need no rows' scales and no bias."""
        after, unscaled = self.norm, None if scaled else matrix
        return {
            "lora": self.lora,
            "row_scales": unscaled and unscaled.row_scales,
            "bias": unscaled and unscaled.bias,
            "out": out,
            "tokens": len(out),
            "rows": matrix.rows if matrix else out.shape[1],
            "out_stride": out.stride(0),
            "norm": _norm_argument(self.input_norm),
            "residual": self.residual,
            "next_squares": self.next_squares,
            "gain": after and after.gain,
            "gain_peak": after and after.peak,
            "inverse_perm": after and after.inverse_perm,
        }
