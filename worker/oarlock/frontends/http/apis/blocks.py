"""Responses and Messages both give one choice as a list of blocks, which a stream opens, extends and closes."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from oarlock.frontends.http.apis.exchange import Exchange, Json
from oarlock.serving.service import Service
from oarlock.serving.types import CompletionEvent

BlockKind = Literal["reasoning", "text", "call"]
_PROSE: tuple[BlockKind, ...] = ("reasoning", "text")


@dataclass(slots=True)
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlocksExchange(Exchange):
    """A whole reply goes through the same steps as a stream, so the two cannot differ."""

    def __init__(self, service: Service, fields: Json) -> None:
        super().__init__(service, fields)
        self.blocks: list[Block] = []  # The last is open until the choice ends.
        self.last: CompletionEvent | None = None  # The latest event.

    @abstractmethod
    def start(self) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def extend(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def finished(self) -> Json:
        """The whole reply."""

    def whole(self, events: list[CompletionEvent]) -> Json:
        for _ in self.changes(events[0]):
            pass
        return self.finished()

    def changes(self, event: CompletionEvent) -> Iterator[Json]:
        if not self.last:
            yield from self.start()
        self.last = event
        calls = list(event.tool_calls)
        if calls and not calls[0].id:  # The rest of an open call came before any text that follows it.
            yield from self._extend(calls.pop(0).arguments)
        for kind, piece in zip(_PROSE, (event.reasoning, event.text), strict=True):
            if piece and not (self.blocks and self.blocks[-1].kind == kind):
                yield from self._begin(Block(len(self.blocks), kind))
            yield from self._extend(piece)
        for call in calls:
            if call.id:
                yield from self._begin(Block(len(self.blocks), "call", call.id, call.name))
            yield from self._extend(call.arguments)
        if event.finish_reason:
            if not self.blocks:  # Clients read the first block without a look.
                yield from self._begin(Block(0, "text"))
            yield from self.close(self.blocks[-1])

    def was_cut(self, block: Block) -> bool:
        return block is self.blocks[-1] and bool(self.last and self.last.finish_reason == "length")

    def _begin(self, block: Block) -> Iterator[Json]:
        self.blocks.append(block)
        if block.index:
            yield from self.close(self.blocks[-2])
        yield from self.open(block)

    def _extend(self, piece: str) -> Iterator[Json]:
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield from self.extend(self.blocks[-1], piece)
