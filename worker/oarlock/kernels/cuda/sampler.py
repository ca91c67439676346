"""Launches the two sampling kernels."""

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.requests import MAX_LOGIT_BIAS
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.launcher import Launcher
from oarlock.kernels.operands import PIECE
from oarlock.kernels.state import DeviceState, Purpose

_BAND, _BAND_WORDS = 512, 8  # So many logits are summed up in so many words.
MAX_VOCAB_SIZE = 1024 * _BAND


class Sampler:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self._launch = launcher.launch
        self._buffers = buffers
        self._state = state

    def expect(self, vocab_size: int) -> None:
        rows = self._state.limits.logits
        self._buffers.reserve(Region.MIXED, torch.float32, rows, ceil_div(vocab_size, _BAND), _BAND_WORDS)
        self._buffers.reserve(Region.WORKSPACE, torch.float32, rows, round_up(vocab_size, PIECE))

    def sample(self, logits: Tensor, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        state, (rows, vocab_size) = self._state, logits.shape
        bands = self._buffers.view(Region.MIXED, torch.float32, rows, ceil_div(vocab_size, _BAND), _BAND_WORDS)
        shared = {
            "raw": logits,
            "adjusted": self._buffers.view(Region.WORKSPACE, torch.float32, rows, logits.stride(0)),
            "logit_tokens": state.logit_tokens,
            "tokens": state.tokens,
            "slots": state.slots,
            "history": state.history,
            "history_stride": state.history.stride(0),
            "stride": logits.stride(0),
            "vocab_size": vocab_size,
            "token_limit": token_limit,
        }
        self._launch(
            "scan_logits",
            {},
            (ceil_div(vocab_size, 8 * _BAND), rows),
            256,
            logits=shared,
            bands=bands,
            biases=state.biases,
            bias_stride=MAX_LOGIT_BIAS,
            softcap=softcap,
        )
        outputs = {"results": state.results, "second_guesses": state.second_guesses, "purpose": purpose}
        self._launch("pick_token", {}, (rows, 1), 1024, logits=shared, bands=bands, **outputs)
