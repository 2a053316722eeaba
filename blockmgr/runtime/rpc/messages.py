"""Dataclasses to msgpack and back. What arrives is checked against the annotations, so a handler can trust its types.

A field is None, a bool, int, float, str or bytes, a Literal, a union, a list, a tuple of fixed length, or another
dataclass or named tuple. On the wire a dataclass is the list of its fields.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgpack

from blockmgr.errors import ConfigError, FormatError

T = TypeVar("T")

MAX_MESSAGE_BYTES = 64 << 20
MAX_ITEMS = 1 << 18  # In all the lists of one message. An item takes one byte to send, and over 50 to hold.
_DEFAULT_ITEMS = 1024
_PLAIN = {NoneType, bool, int, str, bytes}


class Call(Generic[T]):
    """The base of a message that is answered with a `T`. The name of its class is the name of the method."""


@dataclasses.dataclass(frozen=True)
class Max:
    """`Annotated[list[int], Max(8)]` limits the length of a list, str or bytes. A list's is otherwise 1,024."""

    length: int


def encode(message: object) -> bytes:
    try:
        body: bytes = msgpack.packb(message, default=_fields, unicode_errors="surrogatepass")
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"a message holds only bytes, text, 64-bit numbers and lists: {error}") from None
    if len(body) > MAX_MESSAGE_BYTES:
        raise ConfigError(f"a message has {len(body):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}; split it")
    return body


def decode(kind: type[T], body: bytes | bytearray) -> T:
    items = 0

    def count(finished: list[Any]) -> list[Any]:
        nonlocal items
        if (items := items + len(finished)) > MAX_ITEMS:
            raise ValueError(f"it has over {MAX_ITEMS:,} items")
        return finished

    check = _checker(cast(Any, kind), "it")
    try:
        plain = msgpack.unpackb(
            body, list_hook=count, max_array_len=MAX_ITEMS, max_map_len=0, unicode_errors="surrogatepass"
        )
        return cast(T, check(plain))
    except (ValueError, TypeError) as error:
        raise FormatError(f"a message is not a valid {getattr(kind, '__name__', kind)}: {error!s:.200}") from None


def reply_type(call: Call[T]) -> type[T]:
    return cast(type[T], cast(Any, call).__orig_bases__[0].__args__[0])


def _fields(message: Any) -> list[Any]:
    if not hasattr(message, "__dataclass_fields__"):
        raise TypeError(f"{message!r:.80} is none of those")
    return [getattr(message, name) for name in message.__dataclass_fields__]


@functools.cache
def _checker(kind: Any, name: str, limit: int | None = None) -> Callable[[Any], Any]:
    """A function that makes a `kind` of what msgpack read, or raises a ValueError about the field `name`."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _checker(args[0], name, args[1].length)
    if origin is list:
        return _list_checker(args[0], name, _DEFAULT_ITEMS if limit is None else limit)
    if origin is tuple:
        return _record_checker(lambda *items: items, name, [_checker(arg, name) for arg in args])
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        hints = get_type_hints(kind, include_extras=True)
        return _record_checker(cast(Any, kind), name, [_checker(hint, field) for field, hint in hints.items()])
    if origin in (Union, UnionType):
        return _union_checker([_checker(arg, name, limit) for arg in args])
    if kind not in _PLAIN and kind is not float and origin is not Literal:
        raise TypeError(f"{name} is a {kind}, which no message can hold")

    def check(value: Any) -> Any:
        if kind is float:
            fits = type(value) in (int, float) and not math.isnan(value)
        else:
            fits = value in args if origin is Literal else type(value) is kind
        if not fits:
            raise ValueError(f"{name} is not {args or kind.__name__}")
        if limit is not None and value is not None and len(value) > limit:
            raise ValueError(f"{name} has a length of {len(value):,}, over the limit of {limit:,}")
        return value

    return check


def _list_checker(item: Any, name: str, limit: int) -> Callable[[Any], Any]:
    check_item = _checker(item, f"an item of {name}")
    plain = _PLAIN.intersection(get_args(item) if get_origin(item) in (Union, UnionType) else [item])

    def check(value: Any) -> Any:
        if type(value) is not list:
            raise ValueError(f"{name} is not a list")
        if len(value) > limit:
            raise ValueError(f"{name} has {len(value):,} items, over the limit of {limit:,}")
        return value if plain.issuperset(map(type, value)) else list(map(check_item, value))

    return check


def _record_checker(make: Callable[..., Any], name: str, checks: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if type(value) is not list or len(value) != len(checks):
            raise ValueError(f"{name} does not have {len(checks)} fields")
        return make(*[each(field) for each, field in zip(checks, value, strict=True)])

    return check


def _union_checker(checks: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        refusals = []
        for each in checks:
            try:
                return each(value)
            except ValueError as error:
                refusals.append(str(error))
        raise ValueError(", and ".join(refusals))

    return check
