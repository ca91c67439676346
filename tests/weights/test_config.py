import copy
import json
import subprocess
import sys

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from oarlock.models.blocks.mlp import MlpSpec
from oarlock.weights.sources.config import read_spec
from tests.support.checkpoints import write_tiny_llama
from tests.weights.helpers import edited_json, refused

ORIGINAL = {"original_max_position_embeddings": 8192}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL


def spec_of(folder, **values):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | values))
    return read_spec(folder)


def test_absent_keys_have_the_defaults_of_transformers(tmp_path):
    assert spec_of(tmp_path) == spec_of(tmp_path, **LlamaConfig().to_dict())


def test_keys_reach_the_spec(tmp_path):
    spec = spec_of(
        tmp_path,
        vocab_size=101,
        hidden_size=72,
        intermediate_size=88,
        num_hidden_layers=3,
        num_attention_heads=9,
        num_key_value_heads=3,
        head_dim=16,
        hidden_act="gelu_pytorch_tanh",
        max_position_embeddings=77,
        rms_norm_eps=0.5,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        torch_dtype="float16",
    )
    heads, mlp = spec.layers[2]
    assert (spec.vocab_size, spec.hidden, len(spec.layers), spec.max_context, spec.norm_eps) == (101, 72, 3, 77, 0.5)
    assert (heads.query_heads, heads.kv_heads, heads.key_dim, heads.value_dim, heads.scale) == (9, 3, 16, 16, 0.25)
    assert spec.tied_head and heads.bias and spec.dtype == "float16"
    assert mlp == MlpSpec(88, "gelu_tanh", bias=True)


@pytest.mark.parametrize(("saved", "dtype"), [(torch.float16, "float16"), (torch.float32, "bfloat16")])
def test_an_undeclared_dtype_comes_from_the_weights(tmp_path, saved, dtype):
    write_tiny_llama(tmp_path, dtype=saved)
    assert read_spec(tmp_path).dtype == dtype
    with edited_json(tmp_path / "config.json") as config:
        config["dtype"] = "float32"
    assert read_spec(tmp_path).dtype == dtype
    with edited_json(tmp_path / "config.json") as config:
        del config["dtype"]
    assert read_spec(tmp_path).dtype == dtype


@pytest.mark.parametrize("head_dim", [64, 80, 128])
@pytest.mark.parametrize(
    "scaling",
    [
        {},
        {"type": "linear", "factor": 3.0},
        LLAMA3,
        YARN,
        YARN | {"attention_factor": 0.9, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
        YARN | {"factor": None},
        {"rope_type": "yarn", "factor": 2.0},
    ],
)
def test_rope_matches_transformers_under_old_and_new_keys(tmp_path, scaling, head_dim):
    common = {"head_dim": head_dim, "max_position_embeddings": 32768}
    old = common | {"rope_theta": 500000, "rope_scaling": scaling or None}
    new = common | {"rope_parameters": scaling | {"rope_theta": 500000.0}}
    assert spec_of(tmp_path, **old) == spec_of(tmp_path, **new)
    rope, expected = (
        read_spec(tmp_path).layers[0][0].rope,
        LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(old))),
    )
    torch.testing.assert_close(torch.tensor(rope.frequencies), expected.inv_freq, rtol=5e-7, atol=0)
    assert (rope.pairing_dim, rope.magnitude) == (head_dim, pytest.approx(expected.attention_scaling))


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model_type": "phimoe"}, "phimoe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"hidden_size": 4100}, "hidden_size 4100"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"num_hidden_layers": True}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "num_key_value_heads 5"),
        ({"head_dim": 63}, "head_dim 63"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"hidden_act": "relu"}, "relu"),
        ({"torch_dtype": "int8"}, "torch_dtype 'int8'"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 128}, "sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_theta": -1}, "rope_theta"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_scaling": {"type": "spiral", "factor": 2.0}}, "spiral"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_type"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "linear"}}, "needs factor"),
        ({"rope_parameters": LLAMA3 | {"low_freq_factor": 5.0}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": LLAMA3}}, "differ by layer"),
    ],
)
def test_a_bad_or_unsupported_value_is_named(tmp_path, values, named):
    with refused(named):
        spec_of(tmp_path, **values)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, encoding):
    spec, path = spec_of(tmp_path, vocab_size=7), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert read_spec(tmp_path) == spec


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"model_type": ', b"\x80"])
def test_a_missing_or_broken_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with refused(r"config\.json"):
        read_spec(tmp_path)


def test_finding_and_describing_a_model_needs_no_torch(tmp_path):
    write_tiny_llama(tmp_path, tie_word_embeddings=True)
    script = (
        "import sys; from oarlock.weights.sources import config, locate;"
        "assert config.read_spec(locate.locate(sys.argv[1], None)).tied_head;"
        "assert not {'torch', 'huggingface_hub'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0
