"""Messages to msgpack and back. What arrives is checked against the annotations, so a handler can trust its types."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgpack

from blockmgr.errors import ConfigError, FormatError

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform  # Python 3.10 has none.
else:
    dataclass_transform = lambda: lambda kind: kind  # noqa: E731

T = TypeVar("T")

MAX_MESSAGE_BYTES = 64 << 20
MAX_ITEMS = 1 << 18  # In all the lists of one message. An item takes one byte to send, and over 50 to hold.
_DEFAULT_ITEMS = 1024
_TEXT = "surrogatepass"  # Any str comes back as it was sent.
_PLAIN = {NoneType, bool, int, str, bytes}


@dataclass_transform()
class Message:
    """Each subclass is a dataclass, whose name is that of the method. On the wire it is the list of its fields.

    A field is None, a bool, int, float, str or bytes, a Literal, a union, a list, a tuple of fixed length, a named
    tuple or another message.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls)


class Call(Message, Generic[T]):
    """A message that is answered with a `T`."""


class Max(int):
    """`Annotated[list[int], Max(8)]` limits the length of a list, str or bytes. A list's is otherwise 1,024."""


def encode(message: object) -> bytes:
    try:
        body: bytes = msgpack.packb(message, default=_fields, unicode_errors=_TEXT)
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"a message holds only bytes, text, 64-bit numbers and lists: {error}") from None
    if len(body) > MAX_MESSAGE_BYTES:
        raise ConfigError(f"a message has {len(body):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}; split it")
    return body


def decode(kind: type[T], body: bytes | bytearray) -> T:
    items, check = 0, _checker(kind, "it")  # type: ignore[arg-type]

    def count(finished: list[Any]) -> list[Any]:
        nonlocal items
        if (items := items + len(finished)) > MAX_ITEMS:
            raise ValueError(f"it has over {MAX_ITEMS:,} items")
        return finished

    hook = count if len(body) > MAX_ITEMS else None  # A shorter body cannot hold too many.
    try:
        plain = msgpack.unpackb(body, list_hook=hook, max_array_len=MAX_ITEMS, max_map_len=0, unicode_errors=_TEXT)
        message: T = check(plain)
    except (ValueError, TypeError) as error:
        raise FormatError(f"a message is not a valid {getattr(kind, '__name__', kind)}: {error!s:.200}") from None
    return message


def reply_type(call: Any) -> Any:
    return call.__orig_bases__[0].__args__[0]


def _fields(message: object) -> list[Any]:
    if not isinstance(message, Message):
        raise TypeError(f"{message!r:.80} is none of those")
    return list(vars(message).values())


@functools.cache
def _checker(kind: Any, name: str, limit: int | None = None) -> Callable[[Any], Any]:
    """A function that makes a `kind` of what msgpack read, or raises a ValueError about the field `name`."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _checker(args[0], name, args[1])
    if origin is tuple:
        return _record_checker(lambda *items: items, name, [(name, arg) for arg in args])
    if hasattr(kind, "_fields") or dataclasses.is_dataclass(kind):
        return _record_checker(kind, name, list(get_type_hints(kind, include_extras=True).items()))
    if origin in (Union, UnionType):
        return functools.partial(_first_that_fits, [_checker(arg, name, limit) for arg in args])
    if origin is list:
        kind, limit, check_item = list, limit or _DEFAULT_ITEMS, _checker(args[0], f"an item of {name}")
    elif kind not in _PLAIN and kind is not float and origin is not Literal:
        raise TypeError(f"{name} is a {kind}, which no message can hold")

    def check(value: Any) -> Any:
        if kind is float:
            fits = type(value) in (int, float) and not math.isnan(value)
        else:
            fits = value in args if origin is Literal else type(value) is kind
        if not fits:
            raise ValueError(f"{name} is not {args if origin is Literal else kind.__name__}")
        if limit is not None and value is not None and len(value) > limit:
            raise ValueError(f"{name} has a length of {len(value):,}, over the limit of {limit:,}")
        if kind is list and not _PLAIN.intersection(args).issuperset(map(type, value)):
            return list(map(check_item, value))
        return value

    return check


def _record_checker(make: Any, name: str, fields: list[tuple[str, Any]]) -> Callable[[Any], Any]:
    checks = [(kind if kind in _PLAIN else None, _checker(kind, field)) for field, kind in fields]

    def check(value: Any) -> Any:
        if type(value) is not list or len(value) != len(checks):
            raise ValueError(f"{name} does not have {len(checks)} fields")
        return make(*[got if type(got) is plain else each(got) for (plain, each), got in zip(checks, value)])  # noqa: B905

    return check


def _first_that_fits(checks: list[Callable[[Any], Any]], value: Any) -> Any:
    refusals = []
    for check in checks if value is not None else reversed(checks):  # None is written last, and is common.
        try:
            return check(value)
        except ValueError as error:
            refusals.append(str(error))
    raise ValueError(", and ".join(refusals))
