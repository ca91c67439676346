"""Models with Gated DeltaNet layers do all that dense ones do. tests/test_families.py has their plain generation."""

import json
import random
from functools import partial

import pytest
import torch
from msgspec.structs import replace

from oarlock.core.files import read_json
from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from oarlock.core.requests import Constraint, Request, Sampling
from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.lora import read_adapter
from tests.runner.harness import LocalRank
from tests.runner.test_resample import run as run_with_masks
from tests.runner.test_runner import generate, prompts
from tests.runner.test_speculation import SAMPLINGS, assert_same_as_plain, start
from tests.runner.threads import on_ranks
from tests.support.adapters import write_adapter
from tests.support.checkpoints import moe_answers, moe_checkpoint, quantize
from tests.support.families import FAMILIES, LINEAR, write_family
from tests.support.logprobs import assert_as_accurate_as_transformers, assert_close_to, assert_logprobs_agree
from tests.test_checkpoints import PROMPT, check_in_process, full, score
from tests.weights import writers
from tests.weights.helpers import edited_tensors, opened, whole

PAGES = 400  # A state takes about 30.
NARROW = ("in_proj_a", "in_proj_b")
# Each with the modules that its tools leave alone.
FORMATS = {
    "gptq-act-order": (partial(writers.gptq, group=32, act_order=True), NARROW),
    "fp8-block": (partial(writers.fp8, block=(128, 128)), NARROW),
    "awq": (writers.awq, (*NARROW, "in_proj_z")),
    "compressed-int": (writers.compressed_int, ()),
    "nvfp4": (partial(writers.compressed_small_floats, kind="nvfp4"), ()),
    "bitsandbytes": (writers.bitsandbytes, ()),
    "mlx": (writers.mlx, ()),
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, write_family("qwen3.5", folder)


def quantized(folder, out, form):
    writer, left_alone = FORMATS[form]
    model = quantize(
        folder, out, lambda name, weight: "_proj" in name and not name.endswith(left_alone) and writer(weight)
    )
    if form == "mlx":
        with edited_tensors(out) as tensors:
            for name, tensor in tensors.items():
                if name.endswith("conv1d.weight"):
                    tensors[name] = tensor.transpose(1, 2).contiguous()
                elif name.endswith("norm.weight") and "linear_attn" not in name:
                    tensors[name] = tensor + 1
                    model.get_parameter(name).data = tensors[name].float() - 1
    return model


@pytest.mark.parametrize("form", [full(form) if form in ("nvfp4", "bitsandbytes") else form for form in FORMATS])
def test_a_quantized_checkpoint_matches_transformers(hybrid, tmp_path, form, target):
    """Four ranks split both key heads' groups, and unevenly."""
    model = quantized(hybrid[0], tmp_path, form)
    if target:
        check_in_process(tmp_path, model, target, pages=PAGES)
    else:
        assert_logprobs_agree(model, PROMPT, on_ranks(4, tmp_path, score, pages=PAGES)[0], exact=True)


def test_a_plan_heeds_a_configuration_that_skips_the_fused_projection(tmp_path):
    skipping = {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.0.linear_attn.in_proj_qkv"]}
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["qwen3.5"] | {"quantization_config": skipping}))
    with opened(tmp_path, device="meta") as source:
        first, last = (whole(source, f"model.layers.{layer}.linear_attn.in_proj_k", (256, 256)) for layer in (0, 2))
    assert isinstance(first, DenseWeight) and not isinstance(last, DenseWeight)


@pytest.mark.parametrize(
    ("grouped", "target"),
    [
        *((grouped, "reference") for grouped in (False, True)),
        *(pytest.param(grouped, "gpu-native", marks=pytest.mark.gpu) for grouped in (False, True)),
        full(False, "emulated"),
    ],
    indirect=["target"],
)
def test_an_adapter_applies_to_every_projection(hybrid, tmp_path, grouped, target):
    """Over act-order weights, or over Qwen3-Next's projections, whose rows the layer reorders."""
    if grouped:
        keys = {"mlp_only_layers": [0, 1], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        dense, model = tmp_path, write_family("qwen3-next", tmp_path, num_hidden_layers=2, **keys)
    else:
        dense, model = hybrid[0], quantized(hybrid[0], tmp_path, "gptq-act-order")
    folder = tmp_path / "adapter"
    for name, product in write_adapter(folder, dense).items():
        model.get_parameter(name).data += product

    def run(rank):
        adapter = read_adapter(
            read_json(folder / ADAPTER_CONFIG), (folder / ADAPTER_WEIGHTS).read_bytes(), rank.spec, 4
        )
        assert sum("0.linear_attn" in name for name in adapter) == (3 if grouped else 7)
        with rank.context.buffers.on(rank.stream):
            rank.runner.load_adapter(0, adapter)
        return rank.run(Request(0, PROMPT, 12, SAMPLINGS[0], adapter=0))[0]

    settings = {"pages": PAGES, "lora_folder": ".", "step_tokens": 48}
    if target is None:
        token_ids, logprobs = on_ranks(3, tmp_path, run, **settings)[0]
    else:
        rank = LocalRank(tmp_path, target, **settings)
        token_ids, logprobs = run(rank if target.emulated else rank.warm_up())
    assert_logprobs_agree(model, PROMPT + token_ids, logprobs, exact=target is None)


def test_the_state_starts_at_zero_and_covers_the_whole_prompt(hybrid, target):
    """In a slot that was used: a prompt of one token, a first chunk of one, and last chunks of one and of eight."""
    folder, model = hybrid
    rank = LocalRank(folder, target, PAGES, step_tokens=48, max_streams=2, prefix_cache=False).warm_up()
    for lengths in ([100], [1], [47, 30], [49], [56], [2, 97]):
        batch = prompts(*lengths)
        for prompt, (token_ids, logprobs) in zip(batch, generate(rank, batch, 4), strict=True):
            assert_logprobs_agree(model, prompt + token_ids, logprobs, exact=target is None)


def test_a_model_without_attention_runs(tmp_path, target):
    model = write_family("qwen3.5", tmp_path, num_hidden_layers=1, layer_types=[LINEAR])
    model.config.use_cache = False
    check_in_process(tmp_path, model, target, pages=PAGES)


def conversation():
    """A prompt, the same again from the prefix cache, and then more streams than the pool holds."""
    few_tokens = Sampling(temperature=0.5, seed=1, logit_bias=dict.fromkeys(range(2), 50.0), logprobs=0)
    first = Request(0, prompts(70)[0], 30, few_tokens)
    crowd = [Request(i, ids, 18, replace(few_tokens, seed=i)) for i, ids in enumerate(prompts(1, 15, 16, 17))]
    return [[first], [replace(first, sampling=SAMPLINGS[2], max_tokens=12)], crowd]


@pytest.mark.parametrize(("proposer", "least"), [("self-draft", 0.4), full("lookup", 0.2)])
def test_drafts_change_nothing_even_after_a_prefix_hit(hybrid, target, proposer, least, monkeypatch):
    """Token 0 is common, since a draft that stops early leaves padding with that id in its verify step."""
    folder, batches = hybrid[0], conversation()
    if proposer == "lookup":
        monkeypatch.setattr("oarlock.engine.loading.wants_self_draft", lambda *_: False)
    cold = {"prefix_cache": False, "pages": PAGES}
    assert assert_same_as_plain(folder, target, batches, cold, speculation="always", pages=110) > least


def test_a_late_mask_does_not_advance_the_state_twice(hybrid, target):
    """Prompts end on either side of a checkpoint."""
    pick, options = random.Random(0), {"pages": PAGES, "prefix_cache": False}
    requests = [
        Request(i, ids, 20, SAMPLINGS[i % 3], constraint=Constraint("regex", "") if i else None)
        for i, ids in enumerate(prompts(20, 16, 17, 1))
    ]
    plain, speculative = (start(hybrid[0], target, speculation=mode, **options) for mode in ("off", "always"))
    want = run_with_masks(plain, requests, is_late=lambda: False)
    assert run_with_masks(speculative, requests, is_late=lambda: pick.random() < 0.4) == want


def test_thousands_of_tokens_are_as_accurate_as_transformers(tmp_path, target):
    if target is None:
        pytest.skip("it is for the kernels' rounding")
    model = write_family("qwen3.5", tmp_path, max_position_embeddings=8192)
    rank = LocalRank(tmp_path, target, 1000, step_tokens=1000).warm_up()
    batch = prompts(4001, 2500)
    for prompt, (token_ids, logprobs) in zip(batch, generate(rank, batch, 200), strict=True):
        assert_as_accurate_as_transformers(model, prompt + token_ids, logprobs, exact=False)


@pytest.mark.parametrize("ranks", [full(1), 2])
def test_a_published_layout_gives_its_logits_when_served(ranks, serve_on, device):
    """Whole in odd chunks, token by token from each prefix, and again from what the cache has kept of those."""
    answers = moe_answers("qwen3.5-bf16")
    ids, want = answers["input_ids"].tolist(), answers["logits"].log_softmax(-1)
    with serve_on(moe_checkpoint("qwen3.5-bf16"), ranks, step_tokens=37) as client:
        assert_close_to(client.score(token_ids=ids).logprobs, want[range(len(ids) - 1), ids[1:]], device == "cpu")
        lengths = [*range(1, len(ids) + 1), len(ids), 70]
        results = [client.generate(token_ids=ids[:length], max_tokens=1, logprobs=0, seed=length) for length in lengths]
    expected = torch.stack([want[length - 1, each.token_ids[0]] for length, each in zip(lengths, results, strict=True)])
    assert_close_to([each.logprobs[0] for each in results], expected, device == "cpu")
    assert results[-2].cached_tokens >= 64
