"""Loads a checkpoint's tokenizer as transformers does, but without torch and however an editor saved the files."""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from oarlock.core.errors import CheckpointError
from oarlock.core.files import read_json
from oarlock.serving.text.tekken import TEKKEN, tekken_files

_TOKENIZER, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_TEMPLATE, _OTHER_TEMPLATES = "chat_template.jinja", "additional_chat_templates"


def has_tokenizer(folder: Path) -> bool:
    return (folder / _TOKENIZER).exists() or (folder / TEKKEN).exists()


def load_tokenizer(folder: Path, name: str, template_file: str | None) -> Any:
    """`name` is the checkpoint's on the hub, by which transformers corrects a few."""
    _import_without_torch()
    from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig

    stated = read_json(folder / "config.json")
    kind = stated.get("model_type", "")
    config = AutoConfig.for_model(kind) if kind in CONFIG_MAPPING else PreTrainedConfig()
    config.update({key: stated[key] for key in ("tokenizer_class", "model_name") if key in stated})
    config.name_or_path = name
    with TemporaryDirectory(prefix="oarlock-tokenizer-") as clean:
        for file, text in _clean_files(folder, template_file).items():
            Path(clean, file).parent.mkdir(exist_ok=True)
            Path(clean, file).write_text(text, encoding="utf-8")
        try:
            # With mistral-common installed, it would otherwise take a class that has no chat template.
            return AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False, mistral_format=False)
        except Exception as error:  # The library raises nothing narrower.
            file = _TOKENIZER if (folder / _TOKENIZER).exists() else TEKKEN
            raise CheckpointError(f"cannot read {file} with {_CONFIG}: {' '.join(str(error).split())}") from error


def _import_without_torch() -> None:
    """transformers looks for torch once, and would spend seconds on it. A process that already has it is left alone."""
    if "torch" not in sys.modules and "transformers" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import transformers  # noqa: F401
        finally:
            del sys.modules["torch"]


def _clean_files(folder: Path, template_file: str | None) -> dict[str, str]:
    config = read_json(folder / _CONFIG) if (folder / _CONFIG).exists() else {}
    config.pop("auto_map", None)  # No code from a checkpoint is run.
    files = {}
    for name in ("special_tokens_map.json", "added_tokens.json"):
        if (folder / name).exists():
            files[name] = json.dumps(read_json(folder / name))
    if template_file or (folder / _TEMPLATE).exists():
        files[_TEMPLATE] = _read_text(Path(template_file or folder / _TEMPLATE))
    if not template_file:
        others = folder.glob(f"{_OTHER_TEMPLATES}/*.jinja")
        files |= {f"{_OTHER_TEMPLATES}/{file.name}": _read_text(file) for file in others}
    if not config.get("chat_template") and (folder / "chat_template.json").exists():  # A processor's.
        config["chat_template"] = read_json(folder / "chat_template.json").get("chat_template")
    if (folder / _TOKENIZER).exists():
        files[_TOKENIZER] = _read_text(folder / _TOKENIZER)
    else:
        files[TEKKEN], usual = tekken_files(folder / TEKKEN)
        config = usual | {key: value for key, value in config.items() if value is not None}
    return files | {_CONFIG: json.dumps(config)}


def _read_text(file: Path) -> str:
    try:
        data = file.read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {file}: {error}") from error
