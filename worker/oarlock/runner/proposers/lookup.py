"""N-gram lookup: drafts what followed the latest tokens when they last occurred."""

from collections.abc import Hashable

from oarlock.core.speculation import LOOKUP
from oarlock.models.decoder import Decoder
from oarlock.runner.proposers.base import Proposer


class NgramLookup(Proposer):
    profile = LOOKUP

    def __init__(self, decoder: Decoder) -> None:
        self.work = {"lookup": decoder.context.backend.speculation.ngram_lookup}

    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        return ["lookup"]
