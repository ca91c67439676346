"""Launches the sampling kernels."""

from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.requests import MAX_LOGIT_BIAS
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.runtime.constants import constant
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import VEC8
from oarlock.kernels.state import DeviceState, Masks, Purpose

_VOCAB_CHUNK, _CHUNK_WORDS = constant("VOCAB_CHUNK"), 8  # So many logits are summed up in so many words.
MAX_VOCAB_SIZE = 1024 * _VOCAB_CHUNK


class CudaSampler:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self._launch = launcher.launch
        self._buffers = buffers
        self._state = state

    def reserve(self, vocab_size: int) -> None:
        rows = self._state.limits.logits
        self._buffers.reserve(Region.MIXED, torch.float32, rows, ceil_div(vocab_size, _VOCAB_CHUNK), _CHUNK_WORDS)
        self._buffers.reserve(Region.WORKSPACE, torch.float32, rows, round_up(vocab_size, VEC8))

    def sample(self, logits: Tensor, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        self._draw(self._logits(logits, token_limit), softcap, purpose)

    def resample(self, logits: Tensor, token_limit: int, softcap: float | None, masks: Masks) -> None:
        self._draw(
            self._logits(logits, token_limit, masks), None, Purpose.PLAIN
        )  # `sample` has capped the logits in place.

    def sync_tokens(self, rows: int) -> None:
        grid, results = (ceil_div(rows, 32), 1), self._state.results
        self._launch("sync_tokens", {}, grid, 32, overlap=False, logits=self._logits(), results=results, rows=rows)

    def local_argmax(
        self, logits: Tensor, first_id: int, widest: int, token_limit: int, softcap: float | None
    ) -> Tensor:
        return self._local_argmax(self._logits(logits, token_limit - first_id), first_id, widest, softcap)

    def global_argmax(self, candidates: Tensor) -> None:
        ranks, rows, words = candidates.shape
        self._launch(
            "global_argmax",
            {},
            (rows, 1),
            32,
            overlap=False,
            logits=self._logits(),
            chunks=candidates,
            results=self._state.results,
            ranks=ranks,
            chunk_count=words // _CHUNK_WORDS,
        )

    def _draw(self, logits: dict[str, Any], softcap: float | None, purpose: Purpose) -> None:
        state, chunks = self._state, self._local_argmax(logits, 0, logits["vocab_size"], softcap)
        outputs: dict[str, Any] = {
            "results": state.results,
            "alternates": state.alternates,
            "gaps": state.gaps,
            "purpose": purpose,
        }
        self._launch("sample_token", {}, (len(chunks), 1), 1024, logits=logits, chunks=chunks, **outputs)

    def _local_argmax(self, logits: dict[str, Any], first_id: int, widest: int, softcap: float | None) -> Tensor:
        rows, count = len(logits["raw"]), ceil_div(widest, _VOCAB_CHUNK)
        chunks = self._buffers.view(Region.MIXED, torch.float32, rows, count * _CHUNK_WORDS)
        self._launch(
            "local_argmax",
            {},
            (ceil_div(count, 8), rows),
            256,
            logits=logits,
            chunks=chunks,
            biases=self._state.biases,
            bias_stride=MAX_LOGIT_BIAS,
            chunk_count=count,
            first_id=first_id,
            softcap=softcap,
        )
        return chunks

    def _logits(self, raw: Tensor | None = None, token_limit: int = 0, masks: Masks | None = None) -> dict[str, Any]:
        """A `Logits` argument. A kernel that only appends tokens needs no `raw`."""
        state = self._state
        (rows, vocab_size), stride = ((0, 0), 0) if raw is None else (raw.shape, raw.stride(0))
        return {
            "raw": raw,
            "adjusted": self._buffers.view(Region.WORKSPACE, torch.float32, rows, stride),
            "stride": stride,
            "vocab_size": vocab_size,
            "token_limit": token_limit,
            "mask_indices": masks and masks.indices,
            "masks": masks and masks.bits,
            "logit_tokens": state.logit_tokens,
            "tokens": state.tokens,
            "slots": state.slots,
            "history": state.history,
            "history_stride": state.history.stride(0),
        }
