"""LoRA adapters through the whole server, against PEFT's logits and merged models."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

from oarlock.core.messages import ADAPTER_WEIGHTS
from tests.serving.expect import status
from tests.support.adapters import write_adapter
from tests.support.checkpoints import producer_checkpoint, write_tiny_llama
from tests.support.logprobs import assert_close_to, assert_logprobs_agree

PROMPT = list(range(3, 53))


@pytest.mark.parametrize("ranks", [1, 2])
def test_adapters_saved_by_peft_give_their_logits_in_one_batch_with_the_base_model(serve_on, device, ranks):
    names = ["lora-all", "lora-rslora-patterns"]

    def check(adapter):
        expected = load_file(producer_checkpoint(f"expected/{adapter or 'llama-bf16'}.safetensors"))
        ids, want = expected["input_ids"].tolist(), expected["logits"].log_softmax(-1)
        scored = client.score(token_ids=[*ids, 0], logprobs=20, adapter=adapter).top_logprobs
        sampled = client.generate(token_ids=ids, max_tokens=1, logprobs=20, adapter=adapter).top_logprobs
        tops, want = scored + sampled, torch.cat([want, want[-1:]])
        listed = want.gather(1, torch.tensor([list(top) for top in tops]))
        assert_close_to([list(top.values()) for top in tops], listed, exact=device == "cpu")

    lora = tuple(f"{name}={producer_checkpoint(name)}" for name in names)
    with serve_on(producer_checkpoint("llama-bf16"), ranks, lora=lora) as client, ThreadPoolExecutor(6) as threads:
        beside = [client.stream(token_ids=[1], ignore_eos=True, adapter=adapter) for adapter in (None, *names)]
        list(map(next, beside))
        list(threads.map(check, [None, *names] * 2))


def test_adapters_are_loaded_swapped_and_replaced_while_others_run(serve_on, device, tmp_path):
    base = write_tiny_llama(tmp_path / "base")

    def load(name, seed):
        """Returns the model with that adapter merged."""
        model = LlamaForCausalLM.from_pretrained(base, dtype=torch.float32)
        for weight, product in write_adapter(tmp_path / name, base, seed).items():
            model.get_parameter(weight).data += product
        client.load_adapter(name, name)
        return model

    def check(name, model):
        result = client.generate(token_ids=PROMPT, max_tokens=20, ignore_eos=True, logprobs=0, adapter=name)
        assert_logprobs_agree(model, PROMPT + result.token_ids, result.logprobs, exact=device == "cpu")
        return result.cached_tokens

    with serve_on(base, 2, lora_folder=str(tmp_path), max_adapters=2, max_lora_rank=8) as client:
        models = {name: load(name, seed) for seed, name in enumerate("abc")}
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(check, models, models.values())) == [0, 0, 0]
        assert check("a", models["a"]) == 48

        running = client.stream(token_ids=PROMPT, max_tokens=400, ignore_eos=True, logprobs=0, adapter="a")
        chunks = [next(running)]
        reloaded = load("a", seed=9)
        assert check("a", reloaded) == 0
        client.unload_adapter("a")
        chunks += running
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        logprobs = [logprob for chunk in chunks for logprob in chunk.logprobs]
        assert_logprobs_agree(models["a"], PROMPT + tokens, logprobs, exact=device == "cpu")

        write_adapter(tmp_path / "wide", base, r=16)
        with status("INVALID_ARGUMENT", "--max-lora-rank 8"):
            client.load_adapter("b", "wide")
        cut = shutil.copytree(tmp_path / "b", tmp_path / "cut") / ADAPTER_WEIGHTS
        cut.write_bytes(cut.read_bytes()[:-1])
        with status("INVALID_ARGUMENT", "truncated"):
            client.load_adapter("b", "cut")
        assert check("b", models["b"]) == 48
        assert client.status().replicas[0].restarts == 0
