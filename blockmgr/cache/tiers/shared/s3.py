"""A shared store in S3, or in anything that speaks its protocol, through obstore."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import numpy as np

from blockmgr.cache.tiers.shared.client import BUCKETS, PAGE_BYTES, ROOT, Bytes, StoreClient, StoredFile
from blockmgr.errors import FormatError, StorageError, UnavailableError
from blockmgr.runtime.forks import cached_property

T = TypeVar("T")

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# With none of these, obstore would look for credentials at a cloud's metadata address, wherever it runs.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_METADATA_ENDPOINT",),
)
_PATH = re.compile(rf"{ROOT}/([0-9a-f]{{2}})/(\1[0-9a-f]{{30}})/([^/]+)")
# A server's error can quote the request, with its key and token. So only these parts of one are passed on.
_HARMLESS = re.compile(
    r"(?<=status code: )\d{3}|(?<=<Code>)[A-Za-z]{1,40}(?=</Code>)|Connection refused|[Tt]imed ?[Oo]ut"
)
_PAGE = 1000
_CHUNK_BYTES = 256 << 10


class S3Client(StoreClient):
    """Owns the connections to one prefix of a bucket, which the AWS_* variables set up. For any thread."""

    readers = 8

    def __init__(self, bucket: str, prefix: str) -> None:
        super().__init__()
        try:
            import obstore.store
        except ImportError:
            raise UnavailableError("an s3:// store needs obstore: pip install 'blockmgr[s3]'") from None
        self.url, self._obstore, self._bucket, self._prefix = f"s3://{bucket}/{prefix}", obstore, bucket, prefix

    def names(self, run: str) -> list[str]:
        pages = self._pages(f"{ROOT}/{run[:2]}/{run}", None, 0)
        return [file.name for page in pages for file in page]

    def scan(self, first: int = 0) -> Iterator[list[StoredFile]]:
        for bucket, stop in ((first, BUCKETS), (0, first))[: 2 if first else 1]:
            files: list[StoredFile] = []
            for file in (file for page in self._pages(ROOT, f"{ROOT}/{bucket:02x}", PAGE_BYTES) for file in page):
                while bucket < min(int(file.run[:2], 16), stop):
                    yield files
                    bucket, files = bucket + 1, []
                if bucket == stop:
                    break
                files.append(file)
            for _ in range(bucket, stop):
                yield files
                files = []

    def read(self, path: str, ranges: Sequence[tuple[int, int]], into: Bytes) -> bool:
        def read() -> bool:
            starts, stops = zip(*ranges, strict=True)
            if len(ranges) > 1:
                found = self._store.get_ranges(f"{ROOT}/{path}", starts=starts, ends=stops, coalesce=0)
                bodies = [[body] for body in found]
            else:
                bodies = [self._store.get(f"{ROOT}/{path}", options={"range": ranges[0]}).stream(_CHUNK_BYTES)]
            for (start, stop), body in zip(ranges, bodies, strict=True):
                for chunk in body:
                    into[start - starts[0] :][: len(chunk)] = np.frombuffer(chunk, np.uint8)
                    start += len(chunk)
                if start != stop:
                    raise FormatError(f"{path} is too short")
            return True

        return bool(self._call("read", sum(stop - start for start, stop in ranges), read, reads=True))

    def put(self, path: str, data: Bytes) -> None:
        self._call("write to", len(data), lambda: self._store.put(f"{ROOT}/{path}", data.data, use_multipart=False))

    def mark(self, path: str) -> None:
        self.put(path, np.zeros(0, np.uint8))

    def delete(self, paths: Sequence[str]) -> None:
        def delete(page: Sequence[str]) -> None:
            self._store.delete([f"{ROOT}/{path}" for path in page])

        for start in range(0, len(paths), _PAGE):
            self._call("delete from", PAGE_BYTES, partial(delete, paths[start : start + _PAGE]))

    @cached_property
    def _store(self) -> Any:
        if not any(all(map(os.environ.get, names)) for names in _CREDENTIALS):
            ways = ", or ".join(map(" and ".join, _CREDENTIALS))
            raise StorageError(f"there are no credentials for {self.url!r}; set {ways}")
        plain = any(os.environ.get(name, "").lower().startswith("http://") for name in _ENDPOINTS)
        return self._obstore.store.S3Store(
            self._bucket,
            prefix=self._prefix or None,
            client_options={"allow_http": plain, "connect_timeout": "2s", "timeout": "15s"},
            # The circuit breaker does the backing off. One more try covers a connection that the server has closed.
            retry_config={"max_retries": 1, "retry_timeout": timedelta(seconds=1)},
        )

    def _pages(self, prefix: str, after: str | None, nbytes: int) -> Iterator[list[StoredFile]]:
        pages: Any = self._call("list", 0, lambda: self._store.list(prefix, offset=after, chunk_size=_PAGE))
        while page := self._call("list", nbytes, lambda: next(pages, None)):
            found = ((_PATH.fullmatch(each["path"]), each) for each in page)
            yield [
                StoredFile(at[2], at[3], each["size"], each["last_modified"].timestamp()) for at, each in found if at
            ]

    def _call(self, verb: str, nbytes: int, call: Callable[[], T], *, reads: bool = False) -> T | None:
        try:
            with self._timed(nbytes):
                return call()
        except (StorageError, FormatError, MemoryError):
            raise
        except Exception as error:
            why = list(dict.fromkeys(_HARMLESS.findall(str(error)))) or [type(error).__name__]
            if reads and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in why:
                return None
            # A range that is cut short is refused by obstore, and one that starts past the end by the server.
            short = reads and ("416" in why or "Requested " in str(error))
        # Outside the handler, so that the error that may hold credentials is not this one's context.
        if short:
            raise FormatError("the object is too short")
        raise StorageError(
            f"cannot {verb} the shared store {self.url!r} ({', '.join(why)}); check the bucket and the AWS_* variables"
        )
