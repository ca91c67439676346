"""The prefix cache: pages by the digest of the tokens up to their end."""

from array import array
from bisect import bisect_left
from hashlib import sha256

from oarlock.core.plan import PAGE_TOKENS
from oarlock.scheduler.cache.pages import PagePool
from oarlock.scheduler.sequence import Sequence


def prefix_digests(sequence: Sequence) -> list[bytes]:
    """One for each full page before the last token, which stands for that page and all before it."""
    request, digests = sequence.request, sequence.digests
    # The adapter and the frequencies change the keys of the same tokens.
    salt = f"{request.adapter} {sequence.long_rope} {request.cache_salt.hex()}"
    start, stop = len(digests) * PAGE_TOKENS, (len(sequence.tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS
    tokens = array("I", sequence.tokens[start : stop + sequence.lookahead])
    digest = digests[-1] if digests else sha256(salt.encode()).digest()
    for offset in range(0, stop - start, PAGE_TOKENS):
        digest = sha256(digest + tokens[offset : offset + PAGE_TOKENS + sequence.lookahead].tobytes()).digest()
        digests.append(digest)
    return digests


def common_tokens(first: list[bytes], second: list[bytes]) -> int:
    """In the whole pages that begin two sequences, from their digests."""
    return PAGE_TOKENS * bisect_left(range(min(len(first), len(second))), True, key=lambda at: first[at] != second[at])


class PrefixCache:
    """One cache group's. The pool evicts from all groups in one order."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self.find = self._page_of.get
        pool.on_evict.append(self._forget)

    def leading_pages(self, digests: list[bytes]) -> list[int]:
        """Up to the first that is not cached."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def publish(self, digests: list[bytes], pages: list[int]) -> None:
        """Offers held pages to others. One whose content another sequence already offers stays private."""
        page_of, published = self._page_of, []
        # An older copy would age in the cache while this one is in use, and leave a hole in the prefix.
        if older := [page_of[each] for each in digests if each in page_of and not self._pool.is_held(page_of[each])]:
            self._pool.discard(older)
        for digest, page in zip(digests, pages, strict=False):
            if digest not in page_of:
                page_of[digest], self._digest_of[page] = page, digest
                published.append(page)
        self._pool.keep(published)

    def withdraw(self, digests: list[bytes]) -> None:
        """Whoever holds one of the pages keeps it."""
        self._pool.discard([self._page_of[digest] for digest in digests if digest in self._page_of])

    def _forget(self, pages: list[int]) -> None:
        for page in pages:
            if digest := self._digest_of.pop(page, None):
                del self._page_of[digest]
