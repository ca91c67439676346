"""Reads what the driver needs from a checkpoint's folder: its tokenizer, and what it says about generating."""

from pathlib import Path
from typing import Any

import msgspec

from oarlock.api.limits import SAMPLING_RANGES
from oarlock.core.errors import CheckpointError, StartupError
from oarlock.core.files import read_json
from oarlock.core.requests import MAX_LOGIT_BIAS, Sampling
from oarlock.core.settings import Settings
from oarlock.models.spec import ModelSpec
from oarlock.serving.access import Access
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.model import Defaults, ServedModel
from oarlock.serving.requests.checks import check_count, check_sampling, check_stops
from oarlock.serving.text.chat import ChatFormat
from oarlock.serving.text.pretrained import has_tokenizer, load_tokenizer
from oarlock.serving.text.tokenizer import TextEncoder

_FILE = "generation_config.json"

# Keys that change which token is chosen and that Oarlock does not apply, each with the value that turns it off.
_UNSUPPORTED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def read_model(settings: Settings, access: Access, folder: Path, spec: ModelSpec) -> ServedModel:
    defaults, encoder, chat = read_defaults(folder, spec.vocab_size), None, None
    if has_tokenizer(folder):
        encoder = TextEncoder(load_tokenizer(folder, settings.model, settings.chat_template))
        chat = ChatFormat(encoder, folder, settings)
    elif settings.chat_template:
        raise StartupError(f"--chat-template needs a tokenizer, and {folder} has no tokenizer.json")
    context = settings.max_context or spec.max_context
    return ServedModel(settings, access, folder, spec.vocab_size, context, encoder, chat, defaults)


def read_defaults(folder: Path, vocab_size: int) -> Defaults:
    stated = read_json(folder / _FILE) if (folder / _FILE).exists() else {}
    stated = {key: value for key, value in stated.items() if value is not None}
    for key, off in _UNSUPPORTED.items():
        if stated.get(key, off) != off:
            raise CheckpointError(f"{_FILE}: {key}={stated[key]} is not supported; remove it to serve without it")

    values = {"temperature": 1.0} | {key: stated[key] for key in SAMPLING_RANGES if key in stated}
    if not _typed(_FILE, "do_sample", stated.get("do_sample", True), bool):
        values["temperature"] = 0.0
    stops = _listed(_FILE, stated, "stop_strings", str)
    # As in transformers, an id that the model lacks suppresses nothing.
    suppressed = [token for token in _listed(_FILE, stated, "suppress_tokens", int) if 0 <= token < vocab_size]
    try:
        check_count("suppress_tokens", suppressed, MAX_LOGIT_BIAS)
        sampling = check_sampling(msgspec.convert(values, Sampling))
        check_stops("stop_strings", stops)
    except (msgspec.ValidationError, InvalidArgument) as error:
        raise CheckpointError(f"{_FILE}: {error}") from error

    eos_ids = _listed(_FILE, stated, "eos_token_id", int)
    eos_ids += _listed("config.json", read_json(folder / "config.json"), "eos_token_id", int)
    return Defaults(sampling, stops, frozenset(eos_ids), suppressed)


def _listed(file: str, config: dict[str, Any], key: str, item: Any) -> list[Any]:
    """A key that may hold nothing, one item or a list."""
    value = _typed(file, key, config.get(key), item | list[item] | None)
    return [] if value is None else value if isinstance(value, list) else [value]


def _typed(file: str, key: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{file}: {key}: {error}") from error
