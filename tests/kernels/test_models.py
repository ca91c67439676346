"""Whole models on the kernels. A rank that is not warmed up launches them one by one, so it can be emulated."""

from dataclasses import replace

import pytest

from oarlock.core.requests import Request
from oarlock.kernels.cuda.runtime.launcher import Launcher
from tests.runner.harness import LocalRank
from tests.runner.test_runner import generate, prompts
from tests.support.checkpoints import projections, quantize, write_tiny_llama
from tests.support.families import FAMILIES, FULL, LINEAR, MIXTURES, write_family, write_mixture
from tests.support.logprobs import assert_as_accurate_as_transformers
from tests.weights.writers import gptq

SETTINGS = {"step_tokens": 128, "speculation": "off", "prefix_cache": False}


def check_scores(rank, model):
    (scored,) = prompts(90)
    ((_, logprobs),) = rank.run(Request(0, scored, score=True))
    assert_as_accurate_as_transformers(model, scored, logprobs, exact=False)


@pytest.mark.covers("gemv", "decode_attention", family="llama3")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_in_the_emulator(target, family, tmp_path):
    if not target.emulated or target.portable:
        pytest.skip("tests/test_families.py covers the GPU, and cuBLAS's float32 logits need one")
    model = write_family(family, tmp_path)
    rank = LocalRank(tmp_path, target, **SETTINGS)
    check_scores(rank, model)
    (prompt,) = prompts(12)
    ((token_ids, logprobs),) = generate(rank, [prompt], 12)
    assert_as_accurate_as_transformers(model, prompt + token_ids, logprobs, exact=False)


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_matches_transformers_in_the_emulator(target, family, tmp_path):
    if not target.emulated or target.portable:
        pytest.skip("tests/test_mixtures.py covers the GPU, and cuBLAS's float32 logits need one")
    model, (prompt,) = write_mixture(family, tmp_path, exact=False), prompts(8)
    rank = LocalRank(tmp_path, target, **SETTINGS)
    check_scores(rank, model)
    ((token_ids, logprobs),) = generate(rank, [prompt], 16)
    assert_as_accurate_as_transformers(model, prompt + token_ids, logprobs, exact=False)


@pytest.mark.covers("prefill_attention")
@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_an_attention_scale_that_is_three_percent_off_is_seen(target, family, tmp_path, monkeypatch):
    if target.emulated and target.portable:
        pytest.skip("cuBLAS's float32 logits need a GPU")
    model = write_family(family, tmp_path)
    rank, launch = LocalRank(tmp_path, target, **SETTINGS), Launcher.launch
    check_scores(rank, model)

    def launch_wrongly(*positional, **arguments):
        if heads := arguments.get("heads"):
            arguments["heads"] = heads | {"scale": 1.03 * heads["scale"]}
        launch(*positional, **arguments)

    monkeypatch.setattr(Launcher, "launch", launch_wrongly)
    with pytest.raises(AssertionError, match="times the error of bfloat16"):
        check_scores(rank, model)


@pytest.mark.parametrize("form", ["bf16", "int4-act-order", "recurrent"])
def test_a_deep_model_gives_the_same_bits_with_overlap_on_and_off(target, form, tmp_path):
    """Steps of 1, 5, 20 and 100 tokens take different kernels. On a GPU they run as graphs, with no gaps between."""
    if target.portable:
        pytest.skip("its kernels never overlap")
    layers, max_tokens = (2, 3) if target.emulated else (32, 100)
    if form == "recurrent":
        folder = tmp_path
        write_family("qwen3.5", folder, num_hidden_layers=layers, layer_types=[LINEAR, FULL] * (layers // 2))
    else:
        folder = write_tiny_llama(tmp_path, num_hidden_layers=layers)
    if form == "int4-act-order":
        folder = tmp_path / form
        quantize(tmp_path, folder, projections(gptq, group=64, act_order=True))
    results = []
    for overlap in (True, False):
        rank = LocalRank(folder, replace(target, overlap=overlap), pages=1024, max_streams=20, **SETTINGS)
        if not target.emulated:
            rank.warm_up()
        batches = prompts(100), prompts(*range(1, 6)), prompts(*[3] * 20)
        results.append([generate(rank, batch, max_tokens) for batch in batches])
    assert results[0] == results[1]
    assert all(len(logprobs) == max_tokens for batch in results[0] for _, logprobs in batch)
