"""The parser alone: no address in these blobs is ever connected to."""

import struct
import zlib
from pathlib import Path

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr import LayoutConfig
from blockmgr.errors import FormatError
from blockmgr.layouts.geometry import Geometry
from blockmgr.layouts.storage import Kind
from blockmgr.transfer.backends.ucx import blob

GOLDEN = Path(__file__).parent / "golden"
CONTACT = blob.Contact("blockmgr-" + "0123456789abcdef" * 2, "127.0.0.1", 40000, "node-7", "0123456789abcdef")
CONFIG = LayoutConfig(8, 2, 2, 16, 256, torch.bfloat16, 2, first_head=2, total_heads=8)
OFFER = blob.Offer(CONTACT, 3, 1, Kind.PINNED, Geometry.packed(CONFIG, start=1 << 40), True, False, True)
GOOD = blob.encode_offer(OFFER)

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=9), inner, max_size=3),
    max_leaves=4,
)


def sealed(body):
    return GOOD[:12] + struct.pack("<I", zlib.crc32(body)) + body


def refused_or_sound(data):
    try:
        offer = blob.decode_offer(data)
    except FormatError:
        return
    geometry = offer.geometry
    assert geometry.strides.shape == (geometry.config.num_layers, 5) and 0 < offer.owner.port < 65536
    assert geometry.starts.min() >= 0 and (geometry.ends > geometry.starts).all()


def test_version_2_is_read_and_written_as_ever():
    assert (GOLDEN / "export-v2.bin").read_bytes() == GOOD
    assert (GOLDEN / "contact-v2.bin").read_bytes() == blob.encode_contact(CONTACT)
    assert blob.decode_contact(blob.encode_contact(CONTACT)) == CONTACT
    offer = blob.decode_offer(memoryview(GOOD))
    assert offer._replace(geometry=None) == OFFER._replace(geometry=None)
    assert offer.geometry.config.heads == range(2, 4)
    assert offer.geometry.starts.tolist() == [1 << 40, (1 << 40) + 16384]


def test_every_flipped_bit_and_every_cut_is_refused():
    number = int.from_bytes(GOOD, "little")
    flipped = ((number ^ 1 << bit).to_bytes(len(GOOD), "little") for bit in range(8 * len(GOOD)))
    for data in (*flipped, *(GOOD[:size] for size in range(len(GOOD))), GOOD + b"\0"):
        with pytest.raises(FormatError):
            blob.decode_offer(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOOD.hex(), "is a str"),
        (None, "is a NoneType"),
        (GOOD + bytes(blob.MAX_BLOB_BYTES), "none has over"),
        (GOOD[:8] + b"\1" + GOOD[9:], "version 1"),
        (blob.encode_contact(CONTACT), "engine.export"),
        (blob.encode_offer(OFFER._replace(owner=CONTACT._replace(host="localhost"))), "one IP address"),
        (sealed(b"\x91" * 5000), "cannot be parsed"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_refusal_says_why(data, message):
    with pytest.raises(FormatError, match=message):
        blob.decode_offer(data)


def test_the_deepest_layout_fits_in_a_blob():
    deep = Geometry.packed(LayoutConfig(1, 4096, 1, 1, 1, torch.uint8))
    assert blob.decode_offer(blob.encode_offer(OFFER._replace(geometry=deep))).geometry.config.num_layers == 4096


@settings(max_examples=500)
@given(st.integers(0, len(GOOD) - 17), st.integers(0, 8), st.binary(max_size=8))
def test_any_bytes_under_a_right_checksum_are_refused_or_sound(at, cut, insert):
    body = GOOD[16:]
    refused_or_sound(sealed(body[:at] + insert + body[at + cut :]))
    refused_or_sound(sealed(body[:at] + insert + body[at + len(insert) :]))


@settings(max_examples=150)
@given(st.integers(0, 12), values, st.data())
def test_any_value_in_any_field_is_refused_or_sound(index, value, data):
    fields = msgpack.unpackb(GOOD[16:])
    refused_or_sound(sealed(msgpack.packb([*fields[:index], value, *fields[index + 1 :]])))
    config = msgpack.unpackb(fields[8])
    config[data.draw(st.sampled_from([*config, "other"]))] = value
    refused_or_sound(sealed(msgpack.packb([*fields[:8], msgpack.packb(config), *fields[9:]])))
