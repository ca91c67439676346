import argparse
from pathlib import Path

import pytest

from oarlock.cli.flags import add_settings, read_settings, settings_table
from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings


def parse(line):
    parser = argparse.ArgumentParser()
    add_settings(parser)
    return read_settings(parser.parse_args(["model", *line.split()]))


def test_flags_become_settings():
    assert parse("") == Settings(model="model")
    line = "--gpus 3 --device cpu --no-prefix-cache --kv-tokens 512 --share-gpu --random-weights int4 --revision 12"
    assert parse(line + " --gpu-memory-fraction .5") == Settings(
        model="model",
        gpus=3,
        device="cpu",
        prefix_cache=False,
        kv_tokens=512,
        share_gpu=True,
        random_weights="int4",
        revision="12",
        gpu_memory_fraction=0.5,
    )
    assert parse("--lora a=x --lora b=y=z").startup_adapters == {"a": Path("x"), "b": Path("y=z")}


@pytest.mark.parametrize(
    "line",
    [
        "--gpus 0",
        "--replicas 0",
        "--lora path",
        "--lora name=",
        "--gpus 1.5",
        "--device tpu",
        "--port 65536",
        "--max-context -1",
        "--max-streams many",
        "--kv-tokens 0",
        "--gpu-memory-fraction 0",
        "--gpu-memory-fraction 1.1",
        "--gpu-memory-fraction nan",
    ],
)
def test_a_bad_value_is_refused_by_its_flag(line, capsys):
    with pytest.raises(SystemExit):
        parse(line)
    assert f"argument {line.split()[0]}" in capsys.readouterr().err


def test_variables_become_settings_and_flags_override_them(monkeypatch):
    variables = {"GPUS": "2", "PORT": "1", "PREFIX_CACHE": "false", "FP8_KV": "1", "API_KEY": "a, b\r", "DRAFT": ""}
    for name, text in (variables | {"SPECULATION": "off", "GPU_MEMORY_FRACTION": ".5", "LORA": "x=y"}).items():
        monkeypatch.setenv(f"OARLOCK_{name}", text)
    assert parse("--port 2 --no-fp8-kv --lora a=b") == Settings(
        model="model",
        gpus=2,
        port=2,
        prefix_cache=False,
        api_key=("a", "b"),
        speculation="off",
        gpu_memory_fraction=0.5,
        lora=("a=b",),
    )


@pytest.mark.parametrize("line", ["GPUS=0", "INSECURE=perhaps", "DEVICE=tpu", "LORA=path", "METRICS_PORT=65536"])
def test_a_bad_variable_is_named(line, monkeypatch):
    name, text = f"OARLOCK_{line}".split("=")
    monkeypatch.setenv(name, text)
    with pytest.raises(StartupError, match=name):
        parse("")


def test_the_manual_lists_the_settings_as_they_are():
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    assert settings_table() in manual, "Replace its table with the output of: python -m oarlock.cli.flags"
