"""Launches the sampling kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.requests import MAX_LOGIT_BIAS
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.runtime.constants import constant
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import VEC8
from oarlock.kernels.state import DeviceState, LogitsShard, Masks, Purpose

_VOCAB_CHUNK, _CHUNK_WORDS = constant("VOCAB_CHUNK"), 8  # So many logits are summed up in so many words.
_SHORTLIST_WORDS, _TALLY_WORDS = constant("SHORTLIST_WORDS"), constant("TALLY_WORDS")
MAX_VOCAB_SIZE = 1024 * _VOCAB_CHUNK


class CudaSampler:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self._launch = launcher.launch
        self._buffers = buffers
        self._state = state

    def reserve(self, vocab_size: int, ranks: int) -> None:
        rows = self._state.limits.logits
        self._buffers.reserve(Region.MIXED, torch.float32, rows, ceil_div(vocab_size, _VOCAB_CHUNK), _CHUNK_WORDS)
        self._buffers.reserve(Region.WORKSPACE, torch.float32, rows, round_up(vocab_size, VEC8))
        if ranks > 1:
            self._buffers.reserve(Region.SHORTLISTS, torch.int32, ranks + 1, rows, _SHORTLIST_WORDS + _TALLY_WORDS)

    def sample(self, logits: Tensor, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        self._draw(self._logits(logits, token_limit), softcap, purpose)

    def sample_shard(self, shard: LogitsShard, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        (rows, width), ranks = shard.values.shape, shard.ranks
        logits = self._logits(shard.values, min(max(token_limit - shard.first_id, 0), width), shard.first_id)
        # In each, every rank's part is followed by this one's.
        sizes = [(ranks + 1) * rows * words for words in (_SHORTLIST_WORDS, _TALLY_WORDS)]
        scratch = self._buffers.view(Region.SHORTLISTS, torch.int32, sum(sizes))
        shortlists, tallies = (part.view(ranks + 1, rows, -1) for part in scratch.split(sizes))
        launch = partial(self._launch, defines={}, grid=(rows, 1), logits=logits)
        after_gather = partial(launch, overlap=False, gathered={"shortlists": shortlists, "ranks": ranks})

        chunks = self._local_argmax(logits, softcap)
        launch("shortlist_tokens", threads=1024, chunks=chunks, shortlists=shortlists[-1], purpose=purpose)
        shard.all_gather(shortlists[-1], shortlists[:-1])
        after_gather("tally_finalists", threads=1024, chunks=chunks, tallies=tallies[-1])
        shard.all_gather(tallies[-1], tallies[:-1])
        after_gather("global_argmax", threads=32, draws=self._draws(purpose), tallies=tallies)

    def resample(self, logits: Tensor, token_limit: int, masks: Masks) -> None:
        self._draw(self._logits(logits, token_limit, masks=masks), None, Purpose.PLAIN)

    def sync_tokens(self, rows: int) -> None:
        grid, results = (ceil_div(rows, 32), 1), self._state.results
        self._launch("sync_tokens", {}, grid, 32, overlap=False, logits=self._logits(), results=results, rows=rows)

    def _draw(self, logits: dict[str, Any], softcap: float | None, purpose: Purpose) -> None:
        chunks = self._local_argmax(logits, softcap)
        self._launch(
            "sample_token", {}, (len(chunks), 1), 1024, logits=logits, draws=self._draws(purpose), chunks=chunks
        )

    def _draws(self, purpose: Purpose) -> dict[str, Any]:
        state = self._state
        return {"results": state.results, "alternates": state.alternates, "gaps": state.gaps, "purpose": purpose}

    def _local_argmax(self, logits: dict[str, Any], softcap: float | None) -> Tensor:
        rows, count = len(logits["raw"]), ceil_div(logits["vocab_size"], _VOCAB_CHUNK)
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
            softcap=softcap,
        )
        return chunks

    def _logits(
        self, raw: Tensor | None = None, token_limit: int = 0, first_id: int = 0, masks: Masks | None = None
    ) -> dict[str, Any]:
        """A `Logits` argument. A kernel that only appends tokens needs no `raw`."""
        state = self._state
        (rows, vocab_size), stride = ((0, 0), 0) if raw is None else (raw.shape, raw.stride(0))
        return {
            "raw": raw,
            "adjusted": self._buffers.view(Region.WORKSPACE, torch.float32, rows, stride),
            "stride": stride,
            "vocab_size": vocab_size,
            "token_limit": token_limit,
            "first_id": first_id,
            "mask_indices": masks and masks.indices,
            "masks": masks and masks.bits,
            "logit_tokens": state.logit_tokens,
            "tokens": state.tokens,
            "slots": state.slots,
            "history": state.history,
            "history_stride": state.history.stride(0),
        }
