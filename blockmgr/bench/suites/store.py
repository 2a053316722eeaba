"""The shared store on real KV: a directory beside disk tiers, tmpfs beside the host tier, and S3 beside its client."""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from blockmgr.bench.file_tiers import file_tiers
from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.real_kv import kv_values
from blockmgr.bench.results import Comparison, Measurement, Role, Target
from blockmgr.bench.s3_server import BUCKET, S3Server
from blockmgr.bench.shapes import Shape
from blockmgr.bench.workload import Workload
from blockmgr.cache.manager import BlockManager
from blockmgr.cache.tiers.shared.client import ROOT, path_of
from blockmgr.cache.tiers.shared.names import NO_PARENT, ObjectName
from blockmgr.errors import IntegrityError, UnavailableError
from blockmgr.layouts import LayoutConfig, PhysicalLayout
from blockmgr.transfer.engine import TransferEngine, resources_of
from blockmgr.transfer.region import Region

PAYLOAD, S3_PAYLOAD = 512 << 20, 256 << 20
_OURS, _DISK, _HOST = "shared store, verified", "disk tier", "host tier"
_TMPFS = Path("/dev/shm")
_BARE_REQUESTS = (4, 16)
_OBJECTS_A_RUN, _LINKS_A_FILE = 16, 30_000


def run(bench: Bench) -> None:
    if shutil.disk_usage(bench.directory).free < (needed := 6 * bench.size(PAYLOAD)):
        raise UnavailableError(f"it needs {needed >> 20:,} MiB of disk; use --dir")
    values = kv_values(bench)
    with TransferEngine() as engine:
        for shape in bench.shapes:
            job = Workload(shape, shape.blocks_in(bench.size(PAYLOAD)), values)
            on_a_directory(bench, engine, shape, job)
            on_tmpfs(bench, engine, shape, job)
    try:
        on_s3(bench, values)
    except (UnavailableError, ImportError) as error:
        bench.skip("S3", str(error))
    lookups(bench)


class OneTier:
    """Owns a manager with one tier, which holds the job's blocks as one request. One thread calls it."""

    def __init__(self, engine: TransferEngine, job: Workload, name: str, role: Role, **tier: Any) -> None:
        self._job, self._name, self._role, self._shared = job, name, role, "shared" in tier
        tier = {**tier, "shared_bytes": "1TiB"} if self._shared else tier
        self._cache = BlockManager(job.kv, model="bench", weight_version=1, engine=engine, **tier)
        self._salts, self._stored = itertools.count(), 0
        for _ in range(0 if self._shared else 2):  # The first write to each part of a tier is slower.
            self._renew()
            self._store()

    def writer(self) -> Contender:
        return Contender(self._name, self._role, self._store, self._renew)

    def reader(self) -> Contender:
        def load() -> None:
            self._require(self._cache.load(self._keys, self._job.kv_ids).wait())

        return Contender(self._name, self._role, load, check=self._job.check_kv)

    def close(self) -> None:
        if self._shared:
            self._cache.clear()
        self._cache.close()

    def _renew(self) -> None:
        if self._shared:
            self._cache.clear()
            self._cache.flush()
        self._keys = self._cache.keys(
            np.arange(len(self._job.slots) * self._cache.block_tokens), salt=next(self._salts)
        )

    def _store(self) -> None:
        """A store need not wait for a slow upload, but this does."""
        self._require(self._cache.store(self._keys, self._job.kv_ids).wait())
        self._stored += len(self._keys)
        if self._shared and self._cache.stats()["shared_stored_blocks"] < self._stored:
            self._cache.flush()

    def _require(self, moved: int) -> None:
        if moved != len(self._keys):
            raise IntegrityError(f"the {self._name} moved {moved} of {len(self._keys)} blocks")


def on_a_directory(bench: Bench, engine: TransferEngine, shape: Shape, job: Workload) -> None:
    """All of them use direct I/O, so each read is cold."""
    path, compare = bench.directory / "disk", partial(bench.compare, nbytes=job.nbytes)
    job.fill_kv()
    job.fill_host()
    with (
        closing(OneTier(engine, job, _OURS, "ours", shared=bench.directory / "store")) as ours,
        closing(OneTier(engine, job, _DISK, "limit", disk_dir=path, disk_bytes=job.nbytes + (8 << 20))) as disk,
        file_tiers(job, bench.directory) as others,
    ):
        writers = [ours.writer(), disk.writer(), *(other.writer for other in others)]
        compare(f"write to a directory, {shape.name}", writers)
        job.check_kv()
        job.check_host()
        readers = [ours.reader(), disk.reader(), *(other.reader for other in others)]
        timed = compare(f"cold read from a directory, {shape.name}", readers, target=Target(0.85, "limit"))
        _judge_by_baselines(bench, timed)
    shutil.rmtree(path)


def _judge_by_baselines(bench: Bench, timed: Comparison) -> None:
    """The same figures have a second target."""
    measured = [each for each in timed.measurements if each.role != "limit" and each.samples]
    if len(measured) > 1:
        bench.record(f"{timed.case}, beside others", measured, unit="GB/s", higher_is_better=True, target=Target(1.0))


def on_tmpfs(bench: Bench, engine: TransferEngine, shape: Shape, job: Workload) -> None:
    if not os.access(_TMPFS, os.W_OK) or shutil.disk_usage(_TMPFS).free < 2 * job.nbytes:
        return bench.skip("tmpfs", f"{_TMPFS} has too little room")
    job.fill_kv()
    with (
        tempfile.TemporaryDirectory(prefix="blockmgr-bench-", dir=_TMPFS) as path,
        closing(OneTier(engine, job, _OURS, "ours", shared=path)) as ours,
        closing(OneTier(engine, job, _HOST, "limit", host_bytes=job.nbytes + (8 << 20))) as host,
    ):
        compare = partial(bench.compare, nbytes=job.nbytes)
        compare(f"write to tmpfs, {shape.name}", [ours.writer(), host.writer()])
        job.check_kv()
        compare(f"read from tmpfs, {shape.name}", [ours.reader(), host.reader()], target=Target(0.5, "limit"))


def on_s3(bench: Bench, values: torch.Tensor) -> None:
    import obstore.store

    with ExitStack() as stack:
        server = stack.enter_context(closing(S3Server(bench.directory / "s3")))
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        stack.enter_context(mock.patch.dict(os.environ, {**others, **server.variables, "NO_PROXY": "*"}, clear=True))
        bare = obstore.store.S3Store(BUCKET, prefix="bare", client_options={"allow_http": True})
        for shape in bench.shapes:
            job = Workload(shape, shape.blocks_in(bench.size(S3_PAYLOAD)), values)
            job.fill_host()
            with TransferEngine() as engine:
                engine.warmup(job.kv)
                with closing(OneTier(engine, job, _OURS, "ours", shared=f"s3://{BUCKET}/ours")) as ours:
                    with _memory_growth(bench, f"memory to write to S3 and read back, {shape.name}", engine):
                        ours.writer().seconds()
                        ours.reader().seconds()
                    writers, readers = zip(*(_bare(bare, job, width) for width in _BARE_REQUESTS), strict=True)
                    compare = partial(bench.compare, nbytes=job.nbytes, target=Target(1.0))
                    compare(f"write to S3, {shape.name}", [ours.writer(), *writers])
                    job.check_kv()
                    job.check_host()
                    compare(f"read from S3, {shape.name}", [ours.reader(), *readers])


def _bare(store: Any, job: Workload, width: int) -> tuple[Contender, Contender]:
    """An object for each block, from and to contiguous host blocks, with so many requests at a time."""
    blocks, name = job.packed.view(torch.uint8).flatten(1).numpy(), f"obstore, {width} at a time"

    async def put(block: int) -> None:
        await store.put_async(str(block), blocks[block].data, use_multipart=False)

    async def get(block: int) -> None:
        blocks[block] = np.frombuffer(await (await store.get_async(str(block))).bytes_async(), np.uint8)

    async def move(one: Any) -> None:
        async def lane() -> None:
            for block in todo:
                await one(block)

        todo = iter(job.slots)
        await asyncio.gather(*(lane() for _ in range(width)))

    empty = partial(store.delete, list(map(str, job.slots)))
    return (
        Contender(name, "peer", lambda: asyncio.run(move(put)), empty),
        Contender(name, "peer", lambda: asyncio.run(move(get)), check=job.check_host),
    )


@contextmanager
def _memory_growth(bench: Bench, case: str, engine: TransferEngine) -> Iterator[None]:
    """How far the process's resident memory rises, as a share of the staging budget."""

    def peak() -> int:
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    before = peak()
    yield
    share = (peak() - before) / resources_of(engine).staging.nbytes
    bench.record(case, [Measurement(_OURS, "ours", (share,))], unit="× staging", target=Target(1.0, None))


def lookups(bench: Bench) -> None:
    sizes, config = (32, 320) if bench.quick else (1000, 1_000_000), LayoutConfig(256, 1, 1, 16, 1, torch.uint8)
    kv = PhysicalLayout.builder(config).fully_contiguous().allocate_system().build()
    with ExitStack() as stack:

        def contender(objects: int, role: Role) -> Contender:
            _crowd(bench, path := bench.directory / f"{objects}", objects)
            cache = BlockManager(kv, model="bench", weight_version=1, shared=path, shared_bytes="1TiB")
            stack.enter_context(cache)
            requests = [cache.keys(np.arange(256 * 16), salt=salt) for salt in range(40)]
            for keys in requests[::2]:
                cache.store(keys, range(256)).wait()
            cache.flush()

            def seconds() -> float:
                began = time.perf_counter()
                if list(map(cache.match, requests)) != [256, 0] * 20:
                    raise IntegrityError("a lookup gave the wrong hit")
                return (time.perf_counter() - began) / len(requests)

            return Contender(f"{objects:,} objects", role, seconds, self_timed=True)

        contenders = [contender(sizes[1], "ours"), contender(sizes[0], "limit")]
        bench.compare("look up 256 blocks, hits and misses", contenders, target=Target(1.25, "limit"), repeats=15)


def _crowd(bench: Bench, store: Path, objects: int) -> None:
    """Other requests' objects. A lookup opens none of them, so they are links to empty files."""
    random, name = np.random.default_rng(0), "0" * 16
    other = ObjectName(0, 1, name, Region(range(1), range(1)), False, name, name, 0, math.inf, NO_PARENT)
    names = [str(other._replace(first=at, end=at + 1)) for at in range(_OBJECTS_A_RUN)]
    for number in range(0, objects, _OBJECTS_A_RUN):
        if not number % _LINKS_A_FILE:
            bench.progress("filling the store", number / objects)
            (empty := bench.directory / f"empty-{objects}-{number}").touch()
        os.makedirs(directory := f"{store}/{ROOT}/{path_of(random.bytes(16).hex(), '')}")
        for each in names:
            os.link(empty, directory + each)
