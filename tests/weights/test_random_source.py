from typing import get_args

import pytest
import torch
from transformers import LlamaConfig

from oarlock.core.settings import RandomFormat
from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.formats.weight import same_format
from tests.support.checkpoints import TINY_LLAMA
from tests.weights.helpers import K_PROJ, check_slices, load_model, opened, whole


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("weight_format", ["bf16", "int4"])
def test_a_deep_random_model_has_ordinary_logits(tmp_path, weight_format, tied):
    LlamaConfig(**TINY_LLAMA | {"num_hidden_layers": 16, "tie_word_embeddings": tied}).save_pretrained(tmp_path)
    logits = load_model(tmp_path, weight_format)(torch.arange(16)[None]).logits
    assert 1 < logits.std() < 2


@pytest.mark.parametrize("weight_format", get_args(RandomFormat))
def test_values_depend_on_the_name_alone(tmp_path, weight_format):
    LlamaConfig().save_pretrained(tmp_path)
    with opened(tmp_path, weight_format) as source, opened(tmp_path, weight_format) as other:
        weight = whole(source, K_PROJ, (48, 384))
        values = weight.dequantize(torch.float32)
        check_slices(other, K_PROJ, values)
        assert not torch.equal(whole(source, K_PROJ.replace("0", "1"), (48, 384)).dequantize(torch.float32), values)
        assert isinstance(weight, DenseWeight) == (weight_format == "bf16")
        assert same_format([weight, whole(source, K_PROJ.replace("k_", "q_"), (96, 384))])
        assert isinstance(whole(source, "lm_head", (48, 384)), DenseWeight)


@pytest.mark.parametrize("weight_format", get_args(RandomFormat))
def test_a_random_weight_keeps_the_size_of_its_input(tmp_path, weight_format):
    LlamaConfig().save_pretrained(tmp_path)
    with opened(tmp_path, weight_format) as source:
        values = whole(source, K_PROJ, (64, 1000)).dequantize(torch.float32)
    assert 0.8 < values.std() * 1000**0.5 < 1.3 and values.mean().abs() < 0.03 * values.std()
