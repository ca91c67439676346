"""The text files of a checkpoint: a SentencePiece-style tokenizer that adds BOS and falls back to bytes."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from oarlock.core.settings import Settings
from oarlock.models.spec import ModelSpec
from oarlock.serving.access import Access
from oarlock.serving.checkpoint import read_model
from oarlock.serving.text.pretrained import load_tokenizer
from oarlock.serving.text.tokenizer import TextEncoder

SPECIALS = ["<unk>", "<s>", "</s>", "<|turn|>"]
WORDS = ["▁", "▁Hello", "▁world", "aE", "Db", *"abcdeENDHlorw"]
PIECES = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
BOS, EOS, TURN = 1, 2, 3
VOCAB_SIZE = len(PIECES) + 24  # Heads are often padded.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def ids(*pieces):
    return [PIECES.index(piece) for piece in pieces]


def byte_ids(data):
    return [len(SPECIALS) + byte for byte in data]


def toy_tokenizer(normalized_specials=False):
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, [], byte_fallback=True))
    tokenizer.add_special_tokens([AddedToken(text, normalized=normalized_specials) for text in SPECIALS])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def write_toy(folder, files=None):
    """`files` adds files or replaces them, by name: JSON values, text, or None to leave one out."""
    usual = {
        "config.json": {},
        "tokenizer.json": toy_tokenizer().to_str(),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
    }
    for name, content in (usual | (files or {})).items():
        if content is not None:
            (folder / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return folder


def read_encoder(folder):
    return TextEncoder(load_tokenizer(folder, "toy", None))


def toy_model(folder, files=None, context=4096, vocab_size=VOCAB_SIZE, **settings):
    spec = ModelSpec(vocab_size, 0, (), 0.0, context, False, "bfloat16")
    chosen = Settings(model="toy", **{"port": 0} | settings)
    return read_model(chosen, Access(chosen), write_toy(folder, files), spec)
