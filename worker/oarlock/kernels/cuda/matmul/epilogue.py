"""What a matmul does with its sums. See csrc/matmul/epilogue.cuh."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.cuda.matmul.packing import TILE_ROWS
from oarlock.kernels.operands import DeferredNorm, Matrix, Norm


def squares_stride(width: int) -> int:
    """Room for one token's partial sums of squares."""
    return 4 * ceil_div(width, 4 * TILE_ROWS)


class Epilogue(NamedTuple):
    """gemv and small_gemm take all of it. gemm takes only the kind, and not ADD_NORM."""

    kind: Literal["STORE", "STORE_FLOAT", "SILU", "GELU", "ADD_NORM"]
    lora: dict[str, Any] | None = None
    input_norm: DeferredNorm | None = None  # Its division is applied to the sums.
    residual: Tensor | None = None  # These three are for ADD_NORM.
    norm: Norm | None = None
    next_squares: Tensor | None = None

    @property
    def defines(self) -> dict[str, Any]:
        return {"EPILOGUE": self.kind, "LORA": int(self.lora is not None)}

    def argument(self, matrix: Matrix, out: Tensor, scaled: bool = False) -> dict[str, Any]:
        """An `Outputs`. Sums that are `scaled` already have the rows' scales and bias."""
        before, after = self.input_norm, self.norm
        return {
            "lora": self.lora,
            "row_scales": None if scaled else matrix.row_scales,
            "bias": None if scaled else matrix.bias,
            "out": out,
            "tokens": len(out),
            "rows": matrix.rows,
            "out_stride": out.stride(0),
            "squares": before and before.squares,
            "norm_width": before and len(before.norm.gain),
            "norm_eps": before and before.norm.eps,
            "norm_peak": before and before.norm.peak,
            "residual": self.residual,
            "next_squares": self.next_squares,
            "gain": after and after.gain,
            "gain_peak": after and after.peak,
            "inverse_perm": after and after.inverse_perm,
        }
