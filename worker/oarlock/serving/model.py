"""Everything that the driver knows about the model it serves."""

from dataclasses import dataclass
from pathlib import Path

from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings
from oarlock.models.spec import ModelSpec
from oarlock.serving.access import Access
from oarlock.serving.checkpoint import Defaults, read_defaults
from oarlock.serving.text.tokenizer import TextEncoder


@dataclass(frozen=True, slots=True)
class ServedModel:
    settings: Settings
    access: Access
    folder: Path
    vocab_size: int
    context: int  # As asked for. A replica's KV pool may hold less.
    encoder: TextEncoder | None
    defaults: Defaults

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


def read_model(settings: Settings, access: Access, folder: Path, spec: ModelSpec) -> ServedModel:
    encoder = TextEncoder(folder, settings.chat_template) if (folder / "tokenizer.json").exists() else None
    if settings.chat_template and not encoder:
        raise StartupError(f"--chat-template needs a tokenizer, and {folder} has no tokenizer.json")
    context = settings.max_context or spec.max_context
    return ServedModel(settings, access, folder, spec.vocab_size, context, encoder, read_defaults(folder))
