import json
import random
from contextlib import closing, contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from oarlock.checkpoint.config import read_spec
from oarlock.checkpoint.source import open_source
from oarlock.core.errors import CheckpointError

K_PROJ = "model.layers.0.self_attn.k_proj"


def opened(folder, random_weights=None):
    return closing(open_source(folder, read_spec(folder), torch.device("cpu"), random_weights))


def whole(source, module, shape):
    return source.linear(module, tuple(shape), range(shape[0]), range(shape[1]))


def check_slices(source, module, expected):
    rng, (height, width) = random.Random(0), expected.shape
    assert torch.equal(whole(source, module, expected.shape).dequantize(torch.float32), expected)
    for _ in range(25):
        top, left = rng.randrange(height), rng.randrange(0, width, 8)
        rows, columns = range(top, rng.randint(top + 1, height)), range(left, rng.randint(left + 1, width))
        weight = source.linear(module, (height, width), rows, columns)
        assert torch.equal(weight.dequantize(torch.float32), expected[top : rows.stop, left : columns.stop])
        for tensor in weight.tensors.values():
            assert tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def load_model(folder, random_weights=None):
    """A float32 transformers model filled through a source."""
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder, tie_word_embeddings=read_spec(folder).tied_head))
    with opened(folder, random_weights) as source:
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.data = source.vector(name, len(parameter)).float()
            else:
                parameter.data = whole(source, name.removesuffix(".weight"), parameter.shape).dequantize(torch.float32)
        source.check_all_used()
    return model.requires_grad_(False)


@contextmanager
def refused(match):
    with pytest.raises(CheckpointError, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


@contextmanager
def edited_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def edited_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file(tensors, folder / "model.safetensors")
