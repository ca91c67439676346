"""Everything that the driver knows about the model it serves."""

from dataclasses import dataclass
from pathlib import Path

from oarlock.core.requests import Sampling
from oarlock.core.settings import Settings
from oarlock.serving.access import Access
from oarlock.serving.text.chat import ChatFormat
from oarlock.serving.text.tokenizer import TextEncoder
from oarlock.weights.sources.pinned import Pin


@dataclass(frozen=True, slots=True)
class Defaults:
    """From generation_config.json, and the end-of-sequence ids of config.json too."""

    sampling: Sampling
    stops: list[str]
    eos_ids: frozenset[int]
    suppressed_ids: list[int]


@dataclass(frozen=True, slots=True)
class ServedModel:
    settings: Settings
    access: Access
    folder: Path
    vocab_size: int
    context: int  # As asked for. A replica's KV pool may hold less.
    encoder: TextEncoder | None
    chat: ChatFormat | None  # With an encoder.
    defaults: Defaults
    pins: tuple[Pin, ...] = ()  # They keep `folder`, and any draft's, as they were at start-up.

    @property
    def source(self) -> Path:
        """The folder that the user knows. Read from `folder`."""
        return self.pins[0].manifest.source if self.pins else self.folder

    @property
    def name(self) -> str:
        return self.settings.served_model_name or self.settings.model

    @property
    def token_limit(self) -> int:
        return min(self.encoder.token_limit, self.vocab_size) if self.encoder else self.vocab_size

    @property
    def eos_ids(self) -> frozenset[int]:
        if self.encoder and self.encoder.eos_id is not None:
            return self.defaults.eos_ids | {self.encoder.eos_id}
        return self.defaults.eos_ids

    @property
    def drawable_eos_ids(self) -> tuple[int, ...]:
        return tuple(sorted(token for token in self.eos_ids if 0 <= token < self.token_limit))
