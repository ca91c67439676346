"""Gives a matmul's input the column order and the type that its weight and kernel want."""

import torch

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import VEC8, Activations, Matmul, Matrix


class Inputs:
    def __init__(self, launcher: Launcher, buffers: Buffers) -> None:
        self._launcher = launcher
        self._buffers = buffers

    def reserve(self, matrix: Matrix, tokens: int) -> None:
        if matrix.order is not None:
            self._buffers.reserve(Region.INPUT, self._launcher.dtype, tokens, matrix.columns)
        if matrix.activations:
            self._buffers.reserve(Region.INPUT, torch.uint8, tokens, matrix.columns + 4 * ceil_div(matrix.columns, 128))

    def rounded(self, x: Activations, matmul: Matmul) -> Activations:
        """To FP8, if the kernel wants that."""
        if not matmul.kernel.rounds_activations:
            return x
        rule = matmul.matrix.activations
        assert rule is not None
        (tokens, columns), by_group = x.values.shape, rule.scaling == "group"
        space = self._buffers.view(
            Region.INPUT, torch.uint8, tokens * (columns + 4 * (columns // 128 if by_group else 1))
        )
        codes = space[: tokens * columns].view(torch.float8_e4m3fn).view(tokens, columns)
        scales = space[tokens * columns :].view(torch.float32)
        self._launcher.launch(
            "quantize_rows",
            {"BY_GROUP": int(by_group), "VEC8S": ceil_div(columns, 256 * VEC8)},
            (tokens, 1),
            256,
            x=x.values,
            codes=codes,
            scales=scales,
            columns=columns,
            fixed_scale=rule.scale if rule.scaling == "static" else 0,
        )
        return Activations(codes, scales=scales.view(-1, tokens) if by_group else scales)

    def in_order(self, x: Activations, matrix: Matrix) -> Activations:
        if (order := matrix.order) is None or x.ordered:
            return x
        tokens, vec8s = len(x.values), len(order) // VEC8
        out = self._buffers.view(Region.INPUT, self._launcher.dtype, tokens, len(order))
        self._launcher.launch_small(
            "reorder_columns",
            ceil_div(tokens * vec8s, 256),
            256,
            tokens,
            x=x.values,
            order=order,
            out=out,
            tokens=tokens,
            vec8s=vec8s,
            x_stride=x.values.stride(0),
        )
        return x._replace(values=out, ordered=True)
