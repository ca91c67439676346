"""Draws from logits that are split between ranks, by two small exchanges. csrc/sampling/shortlist.cuh says why."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.core.requests import MAX_TOP_LOGPROBS
from oarlock.kernels.limits import LISTED_TOP_K
from oarlock.kernels.state import ID, LogitsShard

Array = NDArray[Any]

_FINALISTS = 64
_LISTED = _FINALISTS + LISTED_TOP_K + MAX_TOP_LOGPROBS + 3  # With the two best, and a scored row's next token.
_ENTRY = np.dtype([(name, "f8") for name in ("id", "raw", "logit", "score")])
_SHORTLIST = np.dtype([("input_id", "f8"), ("log_total", "f8"), ("entries", _ENTRY, _LISTED)])


class Draw(NamedTuple):
    finite: bool
    id: int
    logprob: float
    likeliest: list[tuple[float, int]]
    alternate: int
    gap: float


class ShardRow(NamedTuple):
    """Its arrays span the vocabulary, with minus infinity for other ranks' tokens."""

    row: int
    token: list[int]
    sampling: np.void
    raw: Array
    logits: Array  # After bias and penalties.
    scores: Array
    following: int  # What a scored row scores.
    token_limit: int


def draw_together(rows: list[ShardRow], shard: LogitsShard) -> list[tuple[Draw, bool]]:
    """Each row's draw, and whether the ranks disagree on the token that it follows."""

    def gather(ours: Array) -> Array:
        part = torch.from_numpy(ours.view(np.float64))
        shard.all_gather(part, parts := part.new_empty(shard.ranks, *part.shape))
        return parts.numpy().view(ours.dtype)

    shortlists = np.zeros(len(shard.values), _SHORTLIST)
    tallies = np.zeros((len(shard.values), 3, shard.ranks * _LISTED))
    with np.errstate(invalid="ignore", over="ignore"):  # Logits that are not finite end their own request.
        for each in rows:
            shortlists[each.row] = _shortlist(each)
        shortlists = gather(shortlists).T
        for each in rows:
            tallies[each.row] = _tally(each, shortlists[each.row]["entries"]["logit"].ravel())
        tallies = gather(tallies).sum(0)
        return [
            (_draw(each, lists, tallies[each.row]), bool((lists["input_id"] != each.token[ID]).any()))
            for each in rows
            for lists in [shortlists[each.row]]
        ]


def _descending(values: Array) -> Array:
    return np.argsort(-values, kind="stable")


def _shortlist(row: ShardRow) -> tuple[int, float, Array]:
    by_logit = _descending(row.logits)
    scores = row.scores[by_logit]
    finalists = by_logit[(scores == np.maximum.accumulate(scores)) & (scores > -np.inf)][:_FINALISTS]
    likeliest = _descending(row.raw[: row.token_limit])[:MAX_TOP_LOGPROBS]
    following = [row.following] * int(row.sampling["score"])
    ids = sorted({*finalists, *by_logit[:LISTED_TOP_K], *likeliest, *_descending(row.scores)[:2], *following})
    entries = np.full(_LISTED, -np.inf, _ENTRY)
    entries[: len(ids)] = [(each, row.raw[each], row.logits[each], row.scores[each]) for each in ids]
    return row.token[ID], float(torch.from_numpy(row.raw).double().logsumexp(0)), entries


def _tally(row: ShardRow, listed: Array) -> Array:
    """For each listed logit: how many of this rank's are higher, their weight, and the weight of its top k."""
    ours, k = np.sort(row.logits.astype(np.float64))[::-1], row.sampling["top_k"]
    weights = np.exp((ours - listed.max()) / (row.sampling["temperature"] or 1))
    higher = np.searchsorted(-ours, -listed)
    total = weights[ours >= (np.sort(listed)[-k] if 0 < k <= LISTED_TOP_K else -np.inf)].sum()
    return np.stack([higher, np.append(0, weights.cumsum())[higher], np.full(len(listed), total)])


def _draw(row: ShardRow, shortlists: Array, tally: Array) -> Draw:
    entries, (higher, weight, total), sampling = shortlists["entries"].ravel(), tally, row.sampling
    log_total, peak = np.logaddexp.reduce(shortlists["log_total"]), entries["logit"].max()
    if not (np.isfinite(log_total) and np.isfinite(peak)):
        return Draw(False, 0, np.nan, [], 0, 0)
    kept = entries["logit"] > -np.inf
    if temperature := sampling["temperature"]:
        kept &= np.exp((entries["logit"] - peak) / temperature) >= sampling["min_p"]
        kept &= (higher < sampling["top_k"]) | (sampling["top_k"] == 0)
        kept &= (weight < sampling["top_p"] * total) | (sampling["top_p"] == 1)
    # Ids ascend among each rank's own tokens, so the lowest wins a tie.
    winner = entries[np.where(kept, entries["score"], -np.inf).argmax()]
    if sampling["score"]:
        winner = entries[np.where(entries["id"] == row.following, entries["raw"], -np.inf).argmax()]
    alternate = entries[np.where(entries["id"] == winner["id"], -np.inf, entries["score"]).argmax()]
    listed = entries[entries["id"] < row.token_limit]
    likeliest = listed[_descending(listed["raw"])[: sampling["top_logprobs"]]]
    top = [(each["raw"] - log_total, int(each["id"])) for each in likeliest]
    gap = abs(float(winner["score"] - alternate["score"])) * float(temperature or 1)
    return Draw(True, int(winner["id"]), winner["raw"] - log_total, top, int(alternate["id"]), gap)
