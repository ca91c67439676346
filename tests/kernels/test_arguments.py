"""The launcher packs a kernel's arguments by name, from the struct in its source."""

import struct

import pytest

from oarlock.kernels.cuda.runtime.arguments import StructPacker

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
