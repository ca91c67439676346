"""The driver's estimate of what a replica's prefix cache holds. A wrong one costs only time."""

from collections import OrderedDict
from itertools import accumulate, takewhile

from oarlock.core.plan import PAGE_TOKENS
from oarlock.core.requests import Request


def page_keys(request: Request) -> list[int]:
    """One for each full page of the prompt, which stands for that page and all before it."""
    pages = zip(*[iter(request.token_ids)] * PAGE_TOKENS, strict=False)
    salt = hash((request.adapter, request.cache_salt))
    return list(accumulate(pages, lambda key, page: hash((key, page)), initial=salt))[1:]


class RecentPrefixes:
    def __init__(self, kv_tokens: int) -> None:
        self._most_pages = kv_tokens // PAGE_TOKENS
        self._keys: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    def __len__(self) -> int:
        return len(self._keys)

    def cached_tokens(self, keys: list[int]) -> int:
        return len(list(takewhile(self._keys.__contains__, keys))) * PAGE_TOKENS

    def remember(self, keys: list[int]) -> None:
        for key in reversed(keys):  # As in the cache, a tail goes before its head.
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._most_pages:
            self._keys.popitem(last=False)
