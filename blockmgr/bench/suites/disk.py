"""Scattered blocks to the disk tier and back, in payload bytes, beside fio, raw NIXL and others' file tiers."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from blockmgr.bench.direct_io import FIO_ENGINES, Direction, RawNixl, fio_seconds
from blockmgr.bench.file_tiers import file_tiers
from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.real_kv import kv_values
from blockmgr.bench.results import Measurement, Role, Target
from blockmgr.bench.shapes import Shape
from blockmgr.bench.workload import VerifiedCopy, Workload
from blockmgr.cache.groups import LayerGroup
from blockmgr.cache.manager import BlockManager
from blockmgr.cache.tiers.disk.directory import costs
from blockmgr.errors import IntegrityError, UnavailableError
from blockmgr.layouts import PhysicalLayout
from blockmgr.layouts.file import FileShape
from blockmgr.transfer.engine import TransferEngine

PAYLOAD = 512 << 20
_FILES = 8
_OURS, _PLAIN, _FILE = "blockmgr, verified", "blockmgr, unpacked tier", "blockmgr, unpacked file"
_TARGET = Target(1.0, "limit")


def run(bench: Bench) -> None:
    needed, free = (_FILES + 1) * bench.size(PAYLOAD), shutil.disk_usage(bench.directory).free
    if free < needed:
        raise UnavailableError(f"it needs {needed >> 20:,} MiB of disk and {free >> 20:,} are free; use --dir")
    values = kv_values(bench)
    with TransferEngine() as engine:
        for shape in bench.shapes:
            count = shape.blocks_in(bench.size(PAYLOAD))
            _write_and_read(bench, engine, shape, Workload(shape, count, values))
            for path in bench.directory.iterdir():
                path.unlink()
            _unpackable(bench, engine, shape, Workload(shape, count))


class DiskOnlyCache:
    """Owns a manager whose one tier is a disk, with the budget of so many unpacked blocks. One thread calls it."""

    def __init__(self, engine: TransferEngine, job: Workload, path: Path, *, pack: bool = True) -> None:
        self._job, self._path, self._salts = job, path, itertools.count()
        self.unpacked_blocks = len(job.slots) + len(job.slots) // 32 + 3
        fixed, each = costs(FileShape(job.kv.config))
        kv = LayerGroup(job.kv, dtype=None if pack else torch.int16)
        size = fixed + self.unpacked_blocks * each
        self._cache = BlockManager([kv], model="bench", weight_version=1, disk_dir=path, disk_bytes=size, engine=engine)
        for _ in range(2):  # The first write to each part of a file is slower, as it is for the baselines.
            self.writer(_OURS).seconds()

    def writer(self, name: str, role: Role = "ours") -> Contender:
        return Contender(name, role, self._store, self._renew)

    def reader(self, name: str, role: Role = "ours") -> Contender:
        def load() -> None:
            self._require(self._cache.load(self._keys, self._job.kv_ids).wait())

        return Contender(
            name, role, load, partial(_evict, self._path / "rank-0" / "group-0.blocks"), self._job.check_kv
        )

    def _renew(self) -> None:
        """Each store is under new keys, which evict the old."""
        self._keys = self._cache.bind([b"%d" % next(self._salts) for _ in self._job.slots])

    def _store(self) -> None:
        self._require(self._cache.store(self._keys, self._job.kv_ids).wait())

    def blocks_held(self) -> float:
        """As a multiple of the unpacked blocks that the budget is for."""
        return self._cache.stats()["disk_used_bytes"] / self._job.kv.config.block_bytes / self.unpacked_blocks

    def close(self) -> None:
        self._cache.close()
        shutil.rmtree(self._path)

    def _require(self, moved: int) -> None:
        if moved != len(self._keys):
            raise IntegrityError(f"the disk tier moved {moved} of {len(self._keys)} blocks")


def _record_room(bench: Bench, case: str, tier: DiskOnlyCache, least: float) -> None:
    held = [Measurement(_OURS, "ours", (tier.blocks_held(),))]
    bench.record(case, held, unit="× unpacked", higher_is_better=True, target=Target(least, None))


def _unpackable(bench: Bench, engine: TransferEngine, shape: Shape, job: Workload) -> None:
    with (
        closing(DiskOnlyCache(engine, job, bench.directory / "packed")) as packed,
        closing(DiskOnlyCache(engine, job, bench.directory / "unpacked", pack=False)) as plain,
    ):
        compare = partial(bench.compare, nbytes=job.nbytes, target=Target(0.97, "limit"))
        compare(f"write random bits, {shape.name}", [packed.writer(_OURS), plain.writer(_PLAIN, "limit")])
        job.check_kv()
        compare(f"cold read random bits, {shape.name}", [packed.reader(_OURS), plain.reader(_PLAIN, "limit")])
        _record_room(bench, f"blocks of random bits a budget, {shape.name}", packed, 0.97)


def _write_and_read(bench: Bench, engine: TransferEngine, shape: Shape, job: Workload) -> None:
    job.fill_host()
    ours, saved, safe = (bench.directory / name for name in ("blocks", "blocks.pt", "blocks.safetensors"))
    disk = PhysicalLayout.builder(job.host.config).fully_contiguous().allocate_disk(ours).build()
    with (
        closing(disk),
        closing(RawNixl(bench.directory / "nixl", job.nbytes)) as raw,
        closing(DiskOnlyCache(engine, job, bench.directory / "tier")) as tier,
        file_tiers(job, bench.directory) as theirs,
    ):

        def compare(case: str, direction: Direction, mine: Contender, *others: Contender) -> None:
            fio = partial(fio_seconds, bench.directory / "fio", job.nbytes, direction)
            peers = [Contender(f"fio, {io}", "peer", partial(fio, io), self_timed=True) for io in FIO_ENGINES]
            peers.append(Contender("fio, huge pages", "peer", partial(fio, "libaio", huge_pages=True), self_timed=True))
            limit = Contender("raw NIXL, huge pages", "limit", partial(raw.seconds, direction), self_timed=True)
            bench.compare(f"{case}, {shape.name}", [mine, *peers, limit, *others], nbytes=job.nbytes, target=_TARGET)

        # The reads below check what these wrote.
        compare(
            "write",
            "write",
            tier.writer(_OURS),
            Contender(_FILE, "other", VerifiedCopy(engine, job.kv, job.kv_ids, disk, job.slots)),
            _saving("torch.save", saved, lambda: torch.save(job.packed, saved)),
            _saving("safetensors", safe, lambda: safetensors.torch.save_file({"kv": job.packed}, safe)),
            *(each.writer for each in theirs),
        )
        read = VerifiedCopy(engine, disk, job.slots, job.kv, job.kv_ids)
        job.check_kv()
        job.check_host()
        compare(
            "cold read",
            "read",
            tier.reader(_OURS),
            Contender(_FILE, "other", read, before=partial(_evict, ours), check=job.check_kv),
            _loading("torch.load", saved, job, lambda: torch.load(saved, mmap=True, weights_only=True)),
            _loading("safetensors", safe, job, lambda: safetensors.torch.load_file(safe)["kv"]),
            *(each.reader for each in theirs),
        )
        _record_room(bench, f"blocks a budget, {shape.name}", tier, 1.3)


def _saving(name: str, path: Path, save: Callable[[], object]) -> Contender:
    """Timed until the bytes have left the page cache, which is where direct I/O ends too."""

    def run() -> None:
        save()
        with path.open("rb") as file:
            os.fdatasync(file.fileno())

    return Contender(name, "peer", run, before=partial(path.unlink, missing_ok=True))


def _loading(name: str, path: Path, job: Workload, load: Callable[[], torch.Tensor]) -> Contender:
    return Contender(name, "peer", lambda: job.packed.copy_(load()), partial(_evict, path), job.check_host)


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
