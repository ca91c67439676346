import pytest

from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tests.frontends.http.served import served


@pytest.fixture(scope="session")
def shared_toy(host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    settings = {"metrics_port": 0, "log_requests": True, "lora": (f"tuned={folder}",), "lora_folder": str(folder)}
    settings["cors_origin"] = ("https://app.example/",)
    with served(host, folder, {ADAPTER_CONFIG: {}, ADAPTER_WEIGHTS: "weights"}, settings) as state:
        yield state


@pytest.fixture
def toy(shared_toy):
    """A tokenizer that adds BOS and falls back to bytes, a context of 4,096, and an adapter named `tuned`."""
    shared_toy.say("Hello world</s>")
    return shared_toy
