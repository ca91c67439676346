from functools import cache

import pytest

from tests.serving.syntax.talk import family_talk


@pytest.fixture(scope="session")
def talk(tmp_path_factory):
    """`talk(name)` is the text path of that family in tests/support/syntaxes.py."""
    return cache(lambda name: family_talk(tmp_path_factory, name))
