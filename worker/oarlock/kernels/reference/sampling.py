"""Sampling written the obvious way, with a sort. The noise is the kernels', so both draw the same tokens."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock.kernels.state import ALTERNATES, BIAS, ID, POSITION, RESULT, SLOT, SLOT_INDEX, DeviceState, Masks, Purpose

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class ReferenceSampler:
    def __init__(self, state: DeviceState) -> None:
        self._state = state
        self._vocab_size = 0

    def reserve(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def sample(self, logits: Tensor, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        for row, token in self._sampled_tokens(len(logits)):
            sample_row(self._state, row, token, _capped(logits[row], softcap), token_limit, purpose)

    def resample(self, logits: Tensor, token_limit: int, softcap: float | None, masks: Masks) -> None:
        for row, token in self._sampled_tokens(len(logits)):
            if (at := int(masks.indices[row])) >= 0:
                capped = _capped(logits[row], softcap)
                sample_row(self._state, row, token, capped, token_limit, Purpose.PLAIN, masks.bits[at])

    def sync_tokens(self, rows: int) -> None:
        for row, token in self._sampled_tokens(rows):
            sync_row(self._state, row, token)

    def local_argmax(
        self, logits: Tensor, first_id: int, widest: int, token_limit: int, softcap: float | None
    ) -> Tensor:
        candidates = torch.zeros(len(logits), 4)
        for row, token in self._sampled_tokens(len(logits)):
            candidates[row] = local_argmax_row(
                self._state, token, _capped(logits[row], softcap), first_id, self._vocab_size, token_limit
            )
        return candidates

    def global_argmax(self, candidates: Tensor) -> None:
        for row, token in self._sampled_tokens(candidates.shape[1]):
            global_argmax_row(self._state, row, token, candidates[:, row])

    def _sampled_tokens(self, rows: int) -> list[tuple[int, list[int]]]:
        indices = self._state.logit_tokens[:rows].tolist()
        return [(row, self._state.tokens[index].tolist()) for row, index in enumerate(indices) if index >= 0]


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return (logits / softcap).tanh().mul(softcap) if softcap else logits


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


def _adjust(state: DeviceState, token: list[int], logits: NDArray[np.float32]) -> NDArray[np.float32]:
    slot, position, logits = token[SLOT_INDEX], token[POSITION], logits.copy()
    sampling = state.slots[slot].numpy().view(SLOT)[0]
    biases, after = np.split(state.biases[slot].numpy().view(BIAS), [sampling["bias_count"]])
    seen = np.insert(state.history[slot, :position].numpy(), position, token[ID])
    logits[biases["id"]] += biases["value"]
    penalty = sampling["repetition_penalty"]
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    output, repeats = np.unique(seen[sampling["prompt_tokens"] :], return_counts=True)
    logits[output] -= sampling["presence_penalty"] + repeats.astype(np.float32) * sampling["frequency_penalty"]
    if position + 1 - sampling["prompt_tokens"] < sampling["min_tokens"]:
        logits[after["id"][: sampling["early_stop_count"]]] = -np.inf
    return logits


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
    noise = gumbel_noise(int(sampling["seed"]), position, len(scaled))
    return scaled + noise, scaled >= floor


def sample_row(
    state: DeviceState,
    row: int,
    token: list[int],
    logits: Tensor,
    token_limit: int,
    purpose: Purpose,
    mask: Tensor | None = None,
) -> None:
    slot, position = token[SLOT_INDEX], token[POSITION]
    sampling = state.slots[slot].numpy().view(SLOT)[0]
    result = state.results[row].numpy().view(RESULT)[0]
    history = state.history[slot].numpy()
    logprobs = logits.log_softmax(0).numpy()
    finite = not np.isnan(logprobs[0])
    chosen, alternate, gap = history[position + 1] if sampling["score"] else 0, 0, 0.0
    if finite and not sampling["score"]:
        adjusted = _adjust(state, token, logits.numpy())[:token_limit]
        if mask is not None:
            adjusted[np.unpackbits(mask.numpy().view(np.uint8), count=token_limit, bitorder="little") == 0] = -np.inf
        if finite := bool(np.isfinite(adjusted.max())):
            chosen, alternate, gap = _draw(adjusted, sampling, position)
    if purpose is not Purpose.VERIFY:
        history[position + 1] = chosen
    if purpose is Purpose.DRAFT:
        at = slot, (position + 1) % ALTERNATES
        state.alternates[at], state.gaps[at] = alternate, gap
        return
    result["id"], result["logprob"] = chosen if finite else -1, logprobs[chosen]
    if count := sampling["top_logprobs"]:
        likeliest = np.argsort(-logits.numpy()[:token_limit], kind="stable")[:count]
        result["top"]["id"][: len(likeliest)] = likeliest
        result["top"]["logprob"][: len(likeliest)] = logprobs[likeliest]


def sync_row(state: DeviceState, row: int, token: list[int]) -> None:
    if state.slots[token[SLOT_INDEX]].numpy().view(SLOT)[0]["constrained"]:
        state.history[token[SLOT_INDEX], token[POSITION] + 1] = state.results[row, 0].clamp(min=0)


def local_argmax_row(
    state: DeviceState, token: list[int], logits: Tensor, first_id: int, vocab_size: int, token_limit: int
) -> Tensor:
    """Of one rank's logits: the best score, its id and its logit, and the log of their exponentials' sum."""
    sampling = state.slots[token[SLOT_INDEX]].numpy().view(SLOT)[0]
    whole = np.full(vocab_size, -np.inf, dtype=np.float32)
    whole[first_id : first_id + len(logits)] = logits.numpy()
    scores = _adjust(state, token, whole)[: min(token_limit, first_id + len(logits))].astype(np.float64)
    if sampling["temperature"]:
        scores = scores / sampling["temperature"] + gumbel_noise(int(sampling["seed"]), token[POSITION], len(scores))
    best = int(scores.argmax())
    return torch.tensor([scores[best], best, whole[best], float(logits.logsumexp(0))])


def global_argmax_row(state: DeviceState, row: int, token: list[int], candidates: Tensor) -> None:
    _, best, logit, _ = candidates[candidates[:, 0].argmax()].tolist()
    log_total = candidates[:, 3].logsumexp(0)
    result, finite = state.results[row].numpy().view(RESULT)[0], bool(log_total.isfinite())
    state.history[token[SLOT_INDEX], token[POSITION] + 1] = int(best) if finite else 0
    result["id"], result["logprob"] = int(best) if finite else -1, logit - float(log_total)
