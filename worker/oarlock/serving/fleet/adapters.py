"""The LoRA adapters by name. The driver keeps their bytes, so a rebuilt replica gets the same weights."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from oarlock.api.limits import MAX_ADAPTER_NAME_CHARACTERS, MAX_ADAPTERS
from oarlock.comm.channel import ChannelClosed
from oarlock.core.messages import DropAdapter, ToControl
from oarlock.serving.errors import CallError, ErrorKind, InvalidArgument
from oarlock.serving.fleet.adapter_files import read_adapter_files
from oarlock.serving.fleet.replica import Replica
from oarlock.serving.fleet.router import Router


class Adapters:
    def __init__(self, router: Router) -> None:
        self.named: dict[str, int] = {}
        self._router = router
        self._ids = itertools.count()
        self._files: dict[int, list[ToControl]] = {}
        self._holders: Counter[int] = Counter()  # An adapter's name, and each call that uses it.
        self._sending = asyncio.Lock()

    async def load(self, name: str, folder: Path, root: Path | None = None) -> None:
        """Calls that began before it keep the weights that the name had."""
        if not (0 < len(name) <= MAX_ADAPTER_NAME_CHARACTERS and name.isprintable()):
            raise InvalidArgument(f"name must have from 1 to {MAX_ADAPTER_NAME_CHARACTERS} printable characters")
        await asyncio.shield(self._load(name, folder, root))  # Half an adapter would spoil the next one.

    def unload(self, name: str) -> None:
        self._release(self._find("name", name))
        del self.named[name]

    @contextmanager
    def use(self, name: str) -> Iterator[int | None]:
        """Yields the adapter's id, which is good until the block ends. No name stands for the base model."""
        if not name:
            yield None
            return
        with self._held(self._find("adapter", name)) as adapter_id:
            yield adapter_id

    async def add_replica(self, replica: Replica) -> None:
        """Gives it every adapter, and then to the router."""
        async with self._sending:
            with ExitStack() as holds:
                for adapter_id in [holds.enter_context(self._held(each)) for each in list(self._files)]:
                    if error := await replica.read_adapter(self._files[adapter_id]):
                        raise ChannelClosed(error)
                self._router.add(replica)

    async def _load(self, name: str, folder: Path, root: Path | None) -> None:
        async with self._sending:
            if name not in self.named and len(self.named) >= MAX_ADAPTERS:
                raise CallError(ErrorKind.RESOURCE_EXHAUSTED, f"the server has {MAX_ADAPTERS} adapters loaded")
            adapter_id = next(self._ids)
            self._files[adapter_id] = files = await asyncio.to_thread(read_adapter_files, folder, adapter_id, root)
            with self._held(adapter_id):
                reads = (replica.read_adapter(files) for replica in self._router.replicas)
                answers = await asyncio.gather(*reads, return_exceptions=True)  # A lost replica reads it when rebuilt.
                if errors := [answer for answer in answers if isinstance(answer, str)]:
                    raise InvalidArgument(errors[0])
                if None not in answers:
                    raise CallError(ErrorKind.UNAVAILABLE, "no replica is up to read the adapter")
                if name in self.named:
                    self.unload(name)
                self.named[name] = adapter_id
                self._holders[adapter_id] += 1

    def _find(self, field: str, name: str) -> int:
        if name not in self.named:
            raise CallError(ErrorKind.NOT_FOUND, f"{field}={name[:MAX_ADAPTER_NAME_CHARACTERS]!r} is not loaded")
        return self.named[name]

    @contextmanager
    def _held(self, adapter_id: int) -> Iterator[int]:
        self._holders[adapter_id] += 1
        try:
            yield adapter_id
        finally:
            self._release(adapter_id)

    def _release(self, adapter_id: int) -> None:
        self._holders[adapter_id] -= 1
        if not self._holders[adapter_id]:
            del self._holders[adapter_id], self._files[adapter_id]
            for replica in self._router.replicas:
                replica.send(DropAdapter(adapter_id))
