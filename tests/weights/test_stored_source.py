import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

from oarlock.models.tensors import VectorSpec
from tests.support.checkpoints import write_tiny_llama
from tests.weights.helpers import K_PROJ, check_slices, edited_json, edited_tensors, load_model, opened, refused

INDEX = "model.safetensors.index.json"
TOKENS = torch.arange(12)[None]


@pytest.fixture
def folder(tmp_path):
    return write_tiny_llama(tmp_path / "whole")


@pytest.fixture
def sharded(folder, tmp_path):
    LlamaForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "sharded", max_shard_size="1MB")
    return tmp_path / "sharded"


def assert_matches_transformers(folder):
    expected = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits
    torch.testing.assert_close(load_model(folder)(TOKENS).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_slices_have_the_stored_values(tmp_path, dtype):
    write_tiny_llama(tmp_path, dtype=dtype, attention_bias=True)
    stored, served = load_file(tmp_path / "model.safetensors"), torch.bfloat16 if dtype == torch.float32 else dtype
    with opened(tmp_path) as source:
        check_slices(source, K_PROJ, stored[f"{K_PROJ}.weight"].to(served).float())
        bias = source.vector(VectorSpec(f"{K_PROJ}.bias", 128, range(5, 70)))
    assert bias.dtype == served and torch.equal(bias, stored[f"{K_PROJ}.bias"][5:70].to(served))


def test_results_do_not_alias_the_file(folder):
    with opened(folder) as source:
        source.vector(VectorSpec("model.norm.weight", 256)).zero_()
        assert source.vector(VectorSpec("model.norm.weight", 256)).all()


def test_a_sharded_checkpoint_loads(sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert_matches_transformers(sharded)


def test_a_stale_index_gives_way_to_a_complete_series_of_shards(sharded):
    """MLX's converter leaves the index of the model that it read."""
    want = load_model(sharded)(TOKENS).logits
    with edited_json(sharded / INDEX) as index:
        index["weight_map"] = dict.fromkeys(index["weight_map"], "model-00001-of-00099.safetensors")
    assert torch.equal(load_model(sharded)(TOKENS).logits, want)
    min(sharded.glob("*.safetensors")).unlink()
    with refused("model-00001-of-00099.safetensors is missing"):
        load_model(sharded)


@pytest.mark.parametrize("head", ["absent", "copy", "different", "alone"])
def test_a_tied_head_is_read_as_transformers_reads_it(tmp_path, head):
    write_tiny_llama(tmp_path, tie_word_embeddings=True)
    with edited_tensors(tmp_path) as tensors:
        if head != "absent":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(int(head == "different"), 0)
        if head == "alone":
            del tensors["model.embed_tokens.weight"]
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("damage", ["missing", "truncated", "empty"])
def test_a_damaged_shard_is_named(sharded, damage):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[: -100 if damage == "truncated" else 0])
    with refused(shard.name):
        load_model(sharded)


@pytest.mark.parametrize("absolute", [True, False])
def test_an_index_may_not_leave_its_folder(folder, sharded, absolute):
    with edited_json(sharded / INDEX) as index:
        index["weight_map"]["lm_head.weight"] = f"{folder if absolute else '../whole'}/model.safetensors"
    with refused("outside its folder"):
        load_model(sharded)


def test_a_folder_without_safetensors_is_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with refused("only safetensors"):
        load_model(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        (f"{K_PROJ}.weight", None, "is missing"),
        ("model.norm.weight", None, "is missing"),
        (f"{K_PROJ}.weight", torch.ones(256, 128), r"has shape \[256, 128\], expected \[128, 256\]"),
        (f"{K_PROJ}.weight", torch.ones(128, 256).to(torch.float8_e4m3fn), "has dtype F8_E4M3"),
        (f"{K_PROJ}.bias", torch.ones(128), "has no place"),
        (f"{K_PROJ}.weight_scale", torch.ones(1), "has no place"),
        ("model.layers.2.input_layernorm.weight", torch.ones(256), "has no place"),
    ],
)
def test_a_missing_wrong_or_extra_tensor_is_named(folder, name, tensor, problem):
    with edited_tensors(folder) as tensors:
        if tensor is None:
            del tensors[name]
        else:
            tensors[name] = tensor
    with refused(f"{name} {problem}"):
        load_model(folder)


def test_harmless_extra_tensors_pass(folder):
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
        tensors[f"{K_PROJ}.bias"] = torch.zeros(128)
        for name in ("k_scale", "v_zero_point", "kv_scale", "k_proj.k_scale", "v_proj.output_scale"):
            tensors[f"model.layers.0.self_attn.{name}"] = torch.ones(1)
    assert_matches_transformers(folder)
