"""Everything that can refuse a model and its settings without torch, for `serve` and `plan` alike."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from oarlock.core.arithmetic import ceil_div
from oarlock.core.errors import StartupError
from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from oarlock.core.plan import PAGE_TOKENS
from oarlock.core.settings import Settings
from oarlock.models.checks import check_rank_count
from oarlock.models.spec import ModelSpec
from oarlock.serving.access import Access
from oarlock.serving.checkpoint import read_model
from oarlock.serving.model import ServedModel
from oarlock.serving.syntax.catalog import check_parser_names
from oarlock.serving.text.chat import template_defaults
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.drafts import layers_of, read_draft
from oarlock.weights.sources.locate import locate
from oarlock.weights.sources.pinned import Pin, naming_source

Find = Callable[[str, str | None], Path]  # From a model's name and revision to its folder.


def check_model(settings: Settings, find: Find = locate, scratch: Path | None = None) -> Callable[[], ServedModel]:
    """Pins the checkpoint, in `scratch`, and makes the quick checks. Returns the slower rest of reading it."""
    access = Access(settings)
    settings = replace(settings, api_key=(), metrics_key=())  # Settings travel to the ranks.
    _check_settings(settings)
    pins = []

    def pin_and_read(name: str, revision: str | None, target: ModelSpec | None = None) -> ModelSpec:
        pins.append(pin := Pin(find(name, revision), scratch))
        with naming_source(pin.folder, pin.manifest.source):
            spec = layers_of(read_draft(pin.folder, target)) if target else read_spec(pin.folder)
        check_rank_count(spec, settings.gpus)
        return spec

    spec = pin_and_read(settings.model, settings.revision)
    if (settings.max_context or 0) > spec.max_context:
        raise StartupError(f"--max-context {settings.max_context} exceeds the model's {spec.max_context}")
    if settings.draft:
        pin_and_read(settings.draft, None, spec)
        settings = replace(settings, draft=str(pins[1].folder))

    def read() -> ServedModel:
        with naming_source(pins[0].folder, pins[0].manifest.source):
            model = read_model(settings, access, pins[0].folder, spec)
            if settings.chat_template and not (model.chat and model.chat.template):
                raise StartupError(f"--chat-template {settings.chat_template} is empty")
            if settings.openai_port is not None and not model.encoder:
                raise StartupError(f"--openai-port needs a tokenizer, and {model.folder} has none")
        return dataclasses.replace(model, pins=tuple(pins))

    return read


def _check_settings(settings: Settings) -> None:
    """An adapter's contents need torch."""
    check_parser_names(settings)
    template_defaults(settings)
    if len(settings.startup_adapters) < len(settings.lora):
        raise StartupError("--lora gives one name twice")
    for name, path in settings.startup_adapters.items():
        for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            if not (path / file).is_file():
                raise StartupError(f"--lora {name}={path}: the folder has no {file}")
    if settings.lora_folder and not Path(settings.lora_folder).is_dir():
        raise StartupError(f"--lora-folder {settings.lora_folder} is not a folder")
    if settings.kv_tokens and ceil_div(settings.kv_tokens, PAGE_TOKENS) * PAGE_TOKENS < (settings.max_context or 0):
        raise StartupError(f"--max-context {settings.max_context} exceeds --kv-tokens {settings.kv_tokens}")
    if settings.all_reduce == "peer" and settings.gpus > 1 and settings.device == "cpu":
        raise StartupError("--all-reduce peer needs GPUs")
