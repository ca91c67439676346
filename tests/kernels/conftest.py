import shutil

import pytest

from tests.kernels.rig import Target

EMULATED = [pytest.mark.full, pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")]


@pytest.fixture(
    params=[
        pytest.param((False, False), id="gpu-native", marks=pytest.mark.gpu),
        pytest.param((False, True), id="gpu-portable", marks=pytest.mark.gpu),
        pytest.param((True, False), id="emulated-native", marks=EMULATED),
        pytest.param((True, True), id="emulated-portable", marks=EMULATED),
    ]
)
def target(request):
    return Target(*request.param, cache=request.config.cache.mkdir("kernels"))
