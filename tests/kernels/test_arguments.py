"""The launcher packs a kernel's arguments by name, from the struct in its source."""

import struct

import pytest

from oarlock.core import plan, requests
from oarlock.kernels import state
from oarlock.kernels.cuda.runtime.arguments import StructPacker
from oarlock.kernels.cuda.runtime.constants import constant

SOURCE = """
struct Inner {
  float scale;
};
struct Args {
  int count;
  const int* values;  // Aligned to 8 bytes.
  Inner inner;
};
"""


def packed(**values):
    packer = StructPacker("Args", SOURCE)
    buffer = bytearray(packer.size)
    packer.pack_into(buffer, 0, values)
    return struct.unpack("<i4xQf4x", buffer)


def test_fields_are_packed_by_name_and_none_is_zero():
    assert packed(inner={"scale": 0.5}, values=16, count=3) == (3, 16, 0.5)
    assert packed(inner=None, values=None, count=3) == (3, 0, 0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"count": 1, "inner": None}, r"Args: missing fields \['values'\]"),
        ({"count": 1, "values": None, "inner": {}}, r"Inner: missing fields \['scale'\]"),
        ({"count": 1, "values": None, "inner": None, "cuont": 1}, r"unknown fields \['cuont'\]"),
    ],
)
def test_a_field_that_is_forgotten_or_unknown_is_an_error(values, message):
    with pytest.raises(TypeError, match=message):
        packed(**values)


def test_the_headers_agree_with_the_numbers_that_all_back_ends_use():
    shared = [(plan, "PAGE_TOKENS"), (requests, "MAX_TOP_LOGPROBS"), (state, "ALTERNATES")]
    assert [constant(name) for _, name in shared] == [getattr(module, name) for module, name in shared]
    with pytest.raises(ValueError, match="SUBNORMAL_LOG2"):  # It is an expression.
        constant("SUBNORMAL_LOG2")
