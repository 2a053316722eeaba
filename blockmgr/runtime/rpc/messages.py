"""Messages to msgpack and back. What arrives is checked against the annotations, so a handler can trust its types.

msgspec does the checking. It does not do the parsing, since it cannot limit the items that it builds, and refuses
text with lone surrogates, as a request's id may have.
"""

from __future__ import annotations

from collections.abc import Sized
from typing import Generic, TypeVar, cast

import msgpack
import msgspec

from blockmgr.errors import ConfigError, FormatError

T = TypeVar("T")

MAX_MESSAGE_BYTES = 64 << 20
MAX_ITEMS = 1 << 18  # In all the lists of one message. An item takes one byte to send, and over 50 to hold.
_MAX_FIELDS = 32


class Message(msgspec.Struct):
    """Fields are plain values, lists, tuples, named tuples or messages. The name of the class names the method."""


class Call(Message, Generic[T]):
    """A message that is answered with a `T`."""


def Max(length: int) -> msgspec.Meta:
    """`Annotated[list[int], Max(8)]` limits the length of a list, str or bytes."""
    return msgspec.Meta(max_length=length)


def encode(message: object) -> bytes:
    try:
        body: bytes = msgpack.packb(message, default=msgspec.structs.asdict, unicode_errors="surrogatepass")
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"a message holds only bytes, text, 64-bit numbers and lists: {error}") from None
    if len(body) > MAX_MESSAGE_BYTES:
        raise ConfigError(f"a message has {len(body):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}; split it")
    return body


def decode(kind: type[T], body: bytes | bytearray) -> T:
    items = 0

    def count(finished: Sized) -> Sized:
        nonlocal items
        if (items := items + len(finished)) > MAX_ITEMS:
            raise ValueError(f"it has over {MAX_ITEMS:,} items")
        return finished

    limits = {"list_hook": count, "object_hook": count, "max_array_len": MAX_ITEMS, "max_map_len": _MAX_FIELDS}
    try:
        plain = msgpack.unpackb(body, unicode_errors="surrogatepass", **limits)
        return msgspec.convert(plain, kind, builtin_types=(bytes,))
    except ValueError as error:
        raise FormatError(f"a message is not a valid {getattr(kind, '__name__', kind)}: {error!s:.200}") from None


def reply_type(call: Call[T]) -> type[T]:
    return cast(type[T], vars(type(call))["__orig_bases__"][0].__args__[0])
