"""A kernel test runs on four targets. Of the emulated ones, only the cases that a `covers` mark picks run by default.

`@pytest.mark.covers("gemv", form="int4")` picks the cases with those parameters, on "emulated-native" unless it
gives a `target`. Each of them must launch the kernels that the mark names.
"""

import pytest

from tests.kernels.rig import NEEDS_COMPILER, Target


def marks_that_pick(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return [
        mark
        for mark in item.iter_markers("covers")
        if all(parameters.get(name) == value for name, value in ({"target": "emulated-native"} | mark.kwargs).items())
    ]


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    items = yield
    if isinstance(items, list) and items:
        used = [mark for item in items for mark in marks_that_pick(item)]
        for mark in items[0].iter_markers("covers"):
            assert mark in used, f"{items[0].originalname} has no case with {mark.kwargs}"
        for item in items:
            if NEEDS_COMPILER.mark in item.own_markers and not marks_that_pick(item):
                item.add_marker("full")
    return items


@pytest.fixture(
    params=[
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu-native", "gpu-portable")),
        *(pytest.param(name, marks=NEEDS_COMPILER) for name in ("emulated-native", "emulated-portable")),
    ]
)
def target(request):
    return Target("emulated" in request.param, "portable" in request.param, request.config.cache.mkdir("kernels"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if named := {kernel for mark in marks_that_pick(item) for kernel in mark.args}:
        missed = named.difference(*(launcher.launched for launcher in item.funcargs["target"].launchers))
        assert not missed, f"the test says that it covers {sorted(missed)}, and never launches them"
    return result
