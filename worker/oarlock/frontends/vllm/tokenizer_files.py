"""The tokenizer's files for a gateway, as a ZIP file."""

import io
from collections.abc import Iterator
from hashlib import sha256
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

from oarlock.serving.model import ServedModel

_FILES = ["tokenizer_config.json", "special_tokens_map.json", "config.json"]
_CHUNK_BYTES = 1 << 20


def _texts(model: ServedModel) -> Iterator[tuple[str, str]]:
    """With the tokenizer and the template that the driver uses, whichever files they came from."""
    assert model.encoder and model.chat
    yield "tokenizer.json", model.encoder.tokenizer.to_str()
    if model.chat.template:
        yield "chat_template.jinja", model.chat.template.source
    for name in _FILES:
        if (file := model.folder / name).is_file():
            yield name, file.read_text(encoding="utf-8-sig")


def pack_tokenizer(model: ServedModel) -> bytes:
    with ZipFile(packed := io.BytesIO(), "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in _texts(model):
            archive.writestr(name, text)
    return packed.getvalue()


def archive_chunks(archive: bytes) -> Iterator[Any]:
    for start in range(0, len(archive), _CHUNK_BYTES):
        last = start + _CHUNK_BYTES >= len(archive)
        digest = sha256(archive).hexdigest() if last else ""
        yield GetTokenizerChunk(data=archive[start : start + _CHUNK_BYTES], sha256=digest)
