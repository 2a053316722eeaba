"""Read a request trace: JSON lines, each with the `hash_ids` of one request's blocks."""

from __future__ import annotations

import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from blockmgr.errors import FormatError, StorageError

MAX_LINE_CHARS = 16 << 20
MAX_LINES = 20_000_000
MAX_BLOCKS = 20_000_000  # summed over all requests
_MAX_ID_CHARS = 256
_EXAMPLE = 'each line is one request in UTF-8, such as {"hash_ids": [0, 1, 2]}'


def read_trace(path: str | os.PathLike[str]) -> list[list[int]]:
    """Each request's blocks, numbered from 0 in order of first sight. The path "-" is standard input.

    A block is its id together with the ids before it, as in a real cache, so ids may be prefix hashes or page hashes.
    """
    numbers: dict[tuple[int, str], int] = {}
    requests, total = [], 0
    for place, line in _lines(path):
        ids = _ids(line, place)
        total += len(ids)
        if total > MAX_BLOCKS:
            raise FormatError(f"{place}: the trace has over {MAX_BLOCKS:,} blocks; replay a shorter stretch of it")
        block = -1
        requests.append([block := numbers.setdefault((block, str(name)), len(numbers)) for name in ids])
    if not total:
        raise FormatError(f"{os.fspath(path)} holds no blocks; {_EXAMPLE}")
    return requests


def _lines(path: str | os.PathLike[str]) -> Iterator[tuple[str, str]]:
    name, number = os.fspath(path), 1
    try:
        with ExitStack() as stack:
            raw: Any = stack.enter_context(open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            text = stack.enter_context(io.TextIOWrapper(raw, "utf-8-sig"))
            while line := text.readline(MAX_LINE_CHARS + 1):
                if len(line) > MAX_LINE_CHARS:
                    raise FormatError(f"{name}, line {number}: it has over {MAX_LINE_CHARS:,} characters; {_EXAMPLE}")
                if number > MAX_LINES:
                    raise FormatError(f"{name} has over {MAX_LINES:,} lines; replay a shorter stretch of it")
                if (line := line.strip()) and not line.startswith(("#", "//", "```")):
                    yield f"{name}, line {number}", line
                number += 1
    except UnicodeDecodeError as error:
        found = error.object[error.start : error.end].hex()
        raise FormatError(f"{name} is not UTF-8 (it has the byte 0x{found}); save it as UTF-8, or use iconv") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"{name}, line {number}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise StorageError(f"the trace {name} cannot be read: {error.strerror}") from None


def _ids(line: str, place: str) -> list[int | str]:
    if line.startswith("["):
        raise FormatError(f"{place} starts a JSON array, but {_EXAMPLE}; jq -c '.[]' converts an array of requests")
    try:
        request = json.loads(line.removesuffix(","))
    except (ValueError, RecursionError) as error:
        reason = (
            f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep or long"
        )
        raise FormatError(f"{place}: {line[:40]!r} is not a line of JSON ({reason}); {_EXAMPLE}") from None
    ids = request.get("hash_ids") if isinstance(request, dict) else None
    if not isinstance(ids, list):
        raise FormatError(f"{place}: {line[:40]!r} has no list named hash_ids; {_EXAMPLE}")
    for at, name in enumerate(ids):
        if type(name) is float and name.is_integer() and abs(name) < 2**53:  # a larger one may have been rounded
            ids[at] = int(name)
        elif type(name) not in (int, str) or len(str(name)) > _MAX_ID_CHARS:
            rule = f"an id is a whole number, or a string of up to {_MAX_ID_CHARS} characters"
            raise FormatError(f"{place}: hash_ids holds {json.dumps(name):.40}; {rule}")
    return ids
