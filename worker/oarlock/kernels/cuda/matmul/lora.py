"""The two matmuls of LoRA, for a batch whose tokens have different adapters."""

from typing import Any

import torch
from torch import Tensor

from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import SMALL_GEMM_TOKENS
from oarlock.kernels.operands import LoraPool
from oarlock.kernels.state import ADAPTER, DeviceState


class Adapters:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self._launcher = launcher
        self._buffers = buffers
        self._state = state
        self._adapters = state.words.new_empty(0)
        self._foreign = self._adapters.bool()  # [tokens, adapters]: the token does not have that adapter.

    def reserve(self, adapters: int, width: int) -> None:
        tokens = self._state.limits.tokens
        self._buffers.reserve(Region.LORA_MIDDLE, torch.float32, SMALL_GEMM_TOKENS, width)
        self._buffers.reserve(Region.LORA_MIDDLE, self._launcher.dtype, tokens, adapters, width)
        self._adapters = torch.arange(adapters, dtype=torch.int32, device=self._buffers.device)
        self._foreign = self._adapters.new_empty(tokens, adapters, dtype=torch.bool)

    def begin_step(self, tokens: int) -> None:
        if tokens > SMALL_GEMM_TOKENS:
            torch.ne(self._state.tokens[:tokens, ADAPTER, None], self._adapters, out=self._foreign[:tokens])

    def lora_a(self, x: Tensor, lora: LoraPool) -> dict[str, Any]:
        """For a few tokens. Returns the argument with which the matmul's epilogue does the rest."""
        (tokens, columns), (rows, _, width) = x.shape, lora.lora_b.shape
        argument = {
            "a": lora.lora_a,
            "b": lora.lora_b,
            "ranks": lora.ranks,
            "tokens": self._state.tokens,
            "middle": self._buffers.view(Region.LORA_MIDDLE, torch.float32, tokens, width),
            "width": width,
            "b_stride": lora.lora_b.stride(0),
        }
        self._launcher.launch_small(
            "lora_a",
            self._launcher.gpu.sms,
            512,
            tokens,
            lora=argument,
            x=x,
            tokens=tokens,
            columns=columns,
            rows=rows,
        )
        return argument

    def add(self, x: Tensor, lora: LoraPool, out: Tensor) -> None:
        """For many tokens: every adapter is applied to each, and the others' shares are zeroed half way."""
        middle = self._buffers.view(Region.LORA_MIDDLE, x.dtype, len(x), *lora.lora_b.shape[1:])
        torch.mm(x, lora.lora_a.flatten(0, 1).T, out=middle.flatten(1))
        middle.masked_fill_(self._foreign[: len(x), :, None], 0)
        out.addmm_(middle.flatten(1), lora.lora_b.flatten(1).T)
