import pytest

from oarlock.core.errors import CheckpointError
from oarlock.core.requests import Sampling
from oarlock.serving.checkpoint import read_defaults
from tests.serving.toy import write_toy


def read(folder, config):
    return read_defaults(write_toy(folder, {"generation_config.json": config}), 100)


@pytest.mark.parametrize(
    ("config", "sampling"),
    [
        (None, Sampling(temperature=1)),
        ({"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.2}, Sampling(repetition_penalty=1.2)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 5, "top_p": None}, Sampling(temperature=0.6, top_k=5)),
        ({"num_beams": 1, "typical_p": 1.0, "suppress_tokens": None, "max_length": 20}, Sampling(temperature=1)),
        ('\ufeff{\r\n"temperature": 2\r\n}', Sampling(temperature=2)),
    ],
)
def test_sampling_keys_are_honoured(tmp_path, config, sampling):
    assert read(tmp_path, config).sampling == sampling


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("typical_p", 0.5),
        ("no_repeat_ngram_size", 3),
        ("suppress_tokens", ["<s>"]),
        ("min_new_tokens", 2),
        ("temperature", -1),
        ("temperature", "warm"),
        ("top_p", 2),
        ("top_k", 1.5),
        ("do_sample", "false"),
        ("eos_token_id", "</s>"),
        ("stop_strings", [""]),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json.*{key}"):
        read(tmp_path, {key: value})
