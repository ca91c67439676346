"""Every text file that Oarlock reads means the same once an editor has added a byte-order mark and CRLF."""

import json
from pathlib import Path

import pytest
from transformers import LlamaForCausalLM

from oarlock import Client
from oarlock.launch.ray.cluster import find_token
from oarlock.weights.quantization import SIDE_FILES, read_quantization
from tests.frontends.certificates import write_certificates
from tests.serving.toy import TEMPLATE, VOCAB_SIZE, write_toy
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_llama


def resave(path):
    text = path.read_text("utf-8")
    if path.suffix == ".json":
        text = json.dumps(json.loads(text), indent=2, ensure_ascii=False)
    path.write_text(text.removesuffix("\n") + "\n", "utf-8-sig", newline="\r\n")


def test_a_model_and_its_adapter_give_the_same_answer(serve, tmp_path):
    whole, folder = write_tiny_llama(tmp_path / "whole", vocab_size=VOCAB_SIZE), tmp_path / "model"
    LlamaForCausalLM.from_pretrained(whole).save_pretrained(folder, max_shard_size="1MB")
    write_adapter(folder / "adapter", whole, lora_alpha=9)
    files = {
        "config.json": None,
        "generation_config.json": {"temperature": 0.5, "top_k": 7},
        "special_tokens_map.json": {"eos_token": "</s>"},
        "tokenizer_config.json": {"bos_token": "<s>"},
        "chat_template.jinja": f"船\n{TEMPLATE}",
    }

    def answer():
        with serve(folder, lora=(f"a={folder}/adapter",), max_streams=1, speculation="off") as client:
            chat = [{"role": "user", "content": "Hello"}]
            return client.generate(messages=chat, adapter="a", max_tokens=12, seed=0, logprobs=0)

    write_toy(folder, files)
    clean = answer()
    edited = [*folder.rglob("*.json"), folder / "chat_template.jinja"]
    assert len(edited) == 8
    for path in edited:
        resave(path)
    assert answer() == clean


@pytest.mark.parametrize("name", SIDE_FILES)
def test_a_quantizers_own_file_says_the_same(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_text('{"bits": 4}')
    resave(tmp_path / name)
    assert read_quantization(tmp_path).values == {"bits": 4}


def test_rays_token_is_the_same(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(path := tmp_path / "token"))
    path.write_text("abc")
    resave(path)
    assert find_token() == "abc"


@pytest.mark.parametrize("name", ["tls_cert", "tls_key", "tls_client_ca", "cert_file", "key_file"])
def test_certificates_and_keys_work_at_both_ends(drive, tmp_path, name):
    server, issue = write_certificates(tmp_path / "tls")
    options = issue("caller")
    resave(Path((server | options)[name]))
    with drive(settings=server) as (plain, _), Client(plain.address, **options) as client:
        assert client.generate("a", max_tokens=1).text == "a"
