"""Sampling written the obvious way, with a sort. The noise is the kernels', so both draw the same tokens."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from oarlock.kernels.reference.shortlists import Draw, ShardRow, draw_together
from oarlock.kernels.state import (
    ALTERNATES,
    BIAS,
    ID,
    POSITION,
    RESULT,
    SLOT,
    SLOT_INDEX,
    DeviceState,
    LogitsShard,
    Masks,
    Purpose,
)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class ReferenceSampler:
    def __init__(self, state: DeviceState) -> None:
        self._state = state
        self._vocab_size = 0

    def reserve(self, vocab_size: int, ranks: int) -> None:
        self._vocab_size = vocab_size

    def sample(self, logits: Tensor, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        for row, token in self._sampled_tokens(len(logits)):
            sample_row(self._state, row, token, _cap(logits[row], softcap), token_limit, purpose)

    def sample_shard(self, shard: LogitsShard, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        rows = []
        for row, token in self._sampled_tokens(len(shard.values)):
            whole = np.full(self._vocab_size, -np.inf, dtype=np.float32)
            whole[shard.first_id :][: shard.values.shape[1]] = _cap(shard.values[row], softcap).numpy()
            sampling, adjusted = _sampling_of(self._state, token), _adjust(self._state, token, whole)
            adjusted[token_limit:] = -np.inf
            scores = adjusted if sampling["temperature"] == 0 else _noisy(adjusted, sampling, token[POSITION])
            following = int(self._state.history[token[SLOT_INDEX], token[POSITION] + 1])
            rows.append(ShardRow(row, token, sampling, whole, adjusted, scores, following, token_limit))
        for each, (draw, diverged) in zip(rows, draw_together(rows, shard), strict=True):
            _put(self._state, each.row, each.token, draw, purpose)
            self._state.results.numpy().view(RESULT)["diverged"][0] |= diverged

    def resample(self, logits: Tensor, token_limit: int, masks: Masks) -> None:
        for row, token in self._sampled_tokens(len(logits)):
            if (at := int(masks.indices[row])) >= 0:
                sample_row(self._state, row, token, logits[row], token_limit, Purpose.PLAIN, masks.bits[at])

    def sync_tokens(self, rows: int) -> None:
        for row, token in self._sampled_tokens(rows):
            sync_row(self._state, row, token)

    def _sampled_tokens(self, rows: int) -> list[tuple[int, list[int]]]:
        indices = self._state.logit_tokens[:rows].tolist()
        return [(row, self._state.tokens[index].tolist()) for row, index in enumerate(indices) if index >= 0]


def _sampling_of(state: DeviceState, token: list[int]) -> np.void:
    sampling: np.void = state.slots[token[SLOT_INDEX]].numpy().view(SLOT)[0]
    return sampling


def _cap(logits: Tensor, softcap: float | None) -> Tensor:
    return logits.div_(softcap).tanh_().mul_(softcap) if softcap else logits


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    bits = bits + _GOLDEN
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def gumbel_noise(seed: int, position: int, count: int) -> NDArray[np.float64]:
    key = _mix(_mix(np.array([seed], dtype=np.uint64)) + np.uint64(position))
    bits = _mix(key + np.arange(count, dtype=np.uint64) * _GOLDEN) >> np.uint64(32)
    return -np.log(-np.log1p(-np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)))


def _noisy(logits: NDArray[np.float32], sampling: np.void, position: int) -> NDArray[np.float64]:
    noise = gumbel_noise(int(sampling["seed"]), position, len(logits))
    return logits.astype(np.float64) / float(sampling["temperature"]) + noise


def _adjust(state: DeviceState, token: list[int], logits: NDArray[np.float32]) -> NDArray[np.float32]:
    slot, position, vocab_size = token[SLOT_INDEX], token[POSITION], len(logits)
    sampling = _sampling_of(state, token)
    biases, after = np.split(state.biases[slot].numpy().view(BIAS), [sampling["bias_count"]])
    seen = np.insert(state.history[slot, :position].numpy(), position, token[ID])
    early_stops = after["id"][: sampling["early_stop_count"]]
    highest = np.concatenate((seen, biases["id"], early_stops)).max(initial=vocab_size - 1)
    logits = np.pad(logits, (0, highest + 1 - vocab_size))  # A request may use ids that a draft model lacks.
    logits[biases["id"]] += biases["value"]
    penalty = sampling["repetition_penalty"]
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    output, repeats = np.unique(seen[sampling["prompt_tokens"] :], return_counts=True)
    logits[output] -= sampling["presence_penalty"] + repeats.astype(np.float32) * sampling["frequency_penalty"]
    if position + 1 - sampling["prompt_tokens"] < sampling["min_tokens"]:
        logits[early_stops] = -np.inf
    return logits[:vocab_size]


def _draw(logits: NDArray[np.float32], sampling: np.void, position: int) -> tuple[int, int, float]:
    """The token, the best of the others before any filter, and the gap between their scores in logits."""
    scores, kept = (logits, True) if sampling["temperature"] == 0 else _scores(logits, sampling, position)
    token = int(np.where(kept, scores, -np.inf).argmax())
    others = np.where(np.arange(len(scores)) == token, -np.inf, scores)
    return token, int(others.argmax()), abs(float(scores[token] - others.max())) * float(sampling["temperature"] or 1)


def _scores(
    logits: NDArray[np.float32], sampling: np.void, position: int
) -> tuple[NDArray[np.float64], NDArray[np.bool]]:
    """With their noise, and which of them the filters keep."""
    scaled = (logits.astype(np.float64) - logits.max()) / sampling["temperature"]
    descending = np.sort(scaled)[::-1]
    if 0 < sampling["top_k"] < len(descending):
        descending = descending[descending >= descending[sampling["top_k"] - 1]]
    weights = np.exp(descending)
    kept = weights >= sampling["min_p"]
    if sampling["top_p"] < 1:
        kept &= weights.cumsum() - weights < sampling["top_p"] * weights.sum()
    floor = descending[kept].min(initial=0)
    return _noisy(logits, sampling, position), scaled >= floor


def sample_row(
    state: DeviceState,
    row: int,
    token: list[int],
    logits: Tensor,
    token_limit: int,
    purpose: Purpose,
    mask: Tensor | None = None,
) -> None:
    sampling, position = _sampling_of(state, token), token[POSITION]
    logprobs = logits.log_softmax(0).numpy()
    finite = not np.isnan(logprobs[0])
    chosen, alternate, gap = int(state.history[token[SLOT_INDEX], position + 1]) if sampling["score"] else 0, 0, 0.0
    if finite and not sampling["score"]:
        adjusted = _adjust(state, token, logits.numpy())[:token_limit]
        if mask is not None:
            adjusted[np.unpackbits(mask.numpy().view(np.uint8), count=token_limit, bitorder="little") == 0] = -np.inf
        if finite := bool(np.isfinite(adjusted.max())):
            chosen, alternate, gap = _draw(adjusted, sampling, position)
    count = sampling["top_logprobs"]
    likeliest = np.argsort(-logits.numpy()[: token_limit if count else 0], kind="stable")[:count]
    top = [(logprobs[each], each) for each in likeliest]
    _put(state, row, token, Draw(finite, chosen, logprobs[chosen], top, alternate, gap), purpose)


def _put(state: DeviceState, row: int, token: list[int], draw: Draw, purpose: Purpose) -> None:
    slot, position = token[SLOT_INDEX], token[POSITION]
    if purpose is not Purpose.VERIFY and not _sampling_of(state, token)["score"]:
        state.history[slot, position + 1] = draw.id
    if purpose is Purpose.DRAFT:
        at = slot, (position + 1) % ALTERNATES
        state.alternates[at], state.gaps[at] = draw.alternate, draw.gap
        return
    result = state.results[row].numpy().view(RESULT)[0]
    result["id"], result["logprob"] = draw.id if draw.finite else -1, draw.logprob
    result["top"][: len(draw.likeliest)] = draw.likeliest


def sync_row(state: DeviceState, row: int, token: list[int]) -> None:
    if _sampling_of(state, token)["constrained"]:
        state.history[token[SLOT_INDEX], token[POSITION] + 1] = state.results[row, 0].clamp(min=0)
