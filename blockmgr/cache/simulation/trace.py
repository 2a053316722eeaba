"""Read a request trace: JSON lines or a JSON array, with each request's `hash_ids` and `timestamp`."""

from __future__ import annotations

import gzip
import io
import json
import math
import operator
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import datetime
from typing import Any

from blockmgr.errors import FormatError, StorageError

MAX_LINE_CHARS = 16 << 20
MAX_ARRAY_CHARS = 256 << 20
MAX_LINES = 20_000_000
MAX_BLOCKS = 20_000_000  # summed over all requests
_MAX_ID_CHARS = 256
_EXAMPLE = 'each line is one request in UTF-8, such as {"hash_ids": [0, 1, 2]}'


def read_trace(path: str | os.PathLike[str]) -> tuple[list[list[int]], list[float]]:
    """Each request's blocks, numbered from 0 in order of first sight, and its time. "-" is standard input.

    A block is its id together with the ids before it, as in a real cache, so ids may be prefix hashes or page hashes.
    A request without a timestamp has that of the one before it, or at the start, of the first that has one.
    """
    numbers: dict[tuple[int, str], int] = {}
    requests, total = list[list[int]](), 0
    times: list[float] = []
    for place, request in _requests(path):
        ids = _ids(request, place)
        if (stamp := request.get("timestamp")) not in (None, ""):
            times += [_time(stamp, place)] * (len(requests) + 1 - len(times))
        else:
            times += times[-1:]
        total += len(ids)
        if total > MAX_BLOCKS:
            raise FormatError(f"{place}: the trace has over {MAX_BLOCKS:,} blocks; replay a shorter stretch of it")
        block = -1
        requests.append([block := numbers.setdefault((block, str(name)), len(numbers)) for name in ids])
    if not total:
        raise FormatError(f"{os.fspath(path)} holds no blocks; {_EXAMPLE}")
    if 2 * sum(map(operator.lt, times, times[1:])) < sum(map(operator.gt, times, times[1:])):
        raise FormatError(f"the timestamps of {os.fspath(path)} run backwards; put the oldest request first")
    return requests, times or [0] * len(requests)


def _requests(path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    name, number, first = os.fspath(path), 1, True
    try:
        with ExitStack() as stack:
            raw: Any = stack.enter_context(open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            text = stack.enter_context(io.TextIOWrapper(raw, "utf-8-sig"))
            while line := text.readline(MAX_LINE_CHARS + 1):
                if first and line.lstrip().startswith("["):
                    yield from _array(line + text.read(MAX_ARRAY_CHARS), name, number)
                    return
                if len(line) > MAX_LINE_CHARS:
                    raise FormatError(f"{name}, line {number}: it has over {MAX_LINE_CHARS:,} characters; {_EXAMPLE}")
                if number > MAX_LINES:
                    raise FormatError(f"{name} has over {MAX_LINES:,} lines; replay a shorter stretch of it")
                if (line := line.strip()) and not line.startswith(("#", "//", "```")):
                    first = False
                    yield f"{name}, line {number}", _parse(line.removesuffix(","), name, number)
                number += 1
    except UnicodeDecodeError as error:
        found = error.object[error.start : error.end].hex()
        raise FormatError(f"{name} is not UTF-8 (it has the byte 0x{found}); save it as UTF-8, or use iconv") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"{name}, line {number}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise StorageError(f"the trace {name} cannot be read: {error.strerror}") from None


def _array(text: str, name: str, line: int) -> Iterator[tuple[str, Any]]:
    if len(text) > MAX_ARRAY_CHARS:
        raise FormatError(f"{name} is an array of over {MAX_ARRAY_CHARS:,} characters; jq -c '.[]' turns it into lines")
    for number, request in enumerate(_parse(text, name, line), 1):
        yield f"{name}, request {number}", request


def _parse(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, reason = line + error.lineno - 1, f"{error.msg} at column {error.colno}"
    except (ValueError, RecursionError):
        reason = "too deep or long"
    raise FormatError(f"{name}, line {line}: this is not JSON ({reason}); {_EXAMPLE}")


def _time(stamp: Any, place: str) -> float:
    for read in (float, lambda text: datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()):
        with suppress(ValueError, OverflowError):
            if math.isfinite(time := read(str(stamp))):
                return time
    raise FormatError(f"{place}: the timestamp is {json.dumps(stamp):.40}; give a number, or an ISO 8601 date and time")


def _ids(request: Any, place: str) -> list[int | str]:
    ids = request.get("hash_ids") if isinstance(request, dict) else None
    if not isinstance(ids, list):
        raise FormatError(f"{place}: {request!r:.40} has no list named hash_ids; {_EXAMPLE}")
    for at, name in enumerate(ids):
        if type(name) is float and name.is_integer() and abs(name) < 2**53:  # a larger one may have been rounded
            ids[at] = int(name)
        elif type(name) not in (int, str) or len(str(name)) > _MAX_ID_CHARS:
            rule = f"an id is a whole number, or a string of up to {_MAX_ID_CHARS} characters"
            raise FormatError(f"{place}: hash_ids holds {json.dumps(name):.40}; {rule}")
    return ids
