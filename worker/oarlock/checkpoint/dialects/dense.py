"""Unquantized weights, as transformers saves them."""

from oarlock.checkpoint.dialects.dialect import Part
from oarlock.checkpoint.tensors import FLOATS, Tensors
from oarlock.formats.dense import DenseWeight


class Dense:
    marker = "weight"

    def read(self, tensors: Tensors, part: Part) -> DenseWeight:
        values = tensors.read(f"{part.module}.weight", FLOATS, part.shape, part.rows, part.columns)
        return DenseWeight(values.to(tensors.dtype))
