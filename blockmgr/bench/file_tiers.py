"""vLLM's file tier and LMCache's, as baselines. They run their own I/O code, and so need those packages.

Both move contiguous host blocks with direct I/O, and verify nothing. Their further copy to the engine is left out.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import select
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from blockmgr.bench.harness import Contender
from blockmgr.bench.workload import Workload
from blockmgr.errors import StorageError, UnavailableError

_VLLM_THREADS = 16  # Its default. It gives a request to one of them, so this is its speed under many requests.
_LMCACHE_BLOCKS, _LMCACHE_WRITERS, _LMCACHE_READERS = 16, 4, 256  # Its defaults, with chunks of 256 tokens.


class FileTier(NamedTuple):
    """The reader gets what the writer has left. Fill the job's host blocks before the one, and wipe them after."""

    writer: Contender
    reader: Contender


@contextlib.contextmanager
def file_tiers(job: Workload, directory: Path) -> Iterator[list[FileTier]]:
    os.environ.update(VLLM_NO_USAGE_STATS="1", LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1")
    with contextlib.ExitStack() as stack:
        tiers = []
        for name, module, start in (
            ("vLLM's file tier", "vllm.v1.kv_offload.tiering.fs.io", _vllm),
            ("LMCache's file tier", "lmcache.lmcache_fs", _lmcache),
        ):
            _empty(path := directory / module)
            stack.callback(shutil.rmtree, path)
            try:
                move = start(importlib.import_module(module), job, path, stack)
            except ImportError:
                move = partial(_missing, module.partition(".")[0])
            writer = Contender(name, "peer", partial(move, True), partial(_empty, path))
            tiers.append(FileTier(writer, Contender(name, "peer", partial(move, False), check=job.check_host)))
        yield tiers


def _vllm(io: Any, job: Workload, path: Path, stack: contextlib.ExitStack) -> Callable[[bool], object]:
    pool, size = stack.enter_context(ThreadPoolExecutor(_VLLM_THREADS)), job.kv.config.block_bytes
    memory, direct = job.packed.view(torch.uint8).numpy().data.cast("B"), io.probe_o_direct(str(path))

    def batch(write: bool, blocks: list[int]) -> None:
        paths, offsets = [f"{path}/{block}.bin" for block in blocks], [block * size for block in blocks]
        (io.batch_store_block if write else io.batch_load_block)(paths, memory, offsets, size, direct)

    batches = [job.slots[at::_VLLM_THREADS] for at in range(min(_VLLM_THREADS, len(job.slots)))]
    return lambda write: list(pool.map(partial(batch, write), batches))


def _lmcache(fs: Any, job: Workload, path: Path, stack: contextlib.ExitStack) -> Callable[[bool], object]:
    client = fs.LMCacheFSClient(str(path), _LMCACHE_WRITERS, "", True, 0, _LMCACHE_READERS, 0)
    stack.callback(client.close)
    chunks = [chunk.numpy().data.cast("B") for chunk in job.packed.view(torch.uint8).split(_LMCACHE_BLOCKS)]
    keys = [f"bench@00000000@0@{number:064x}" for number in range(len(chunks))]

    def move(write: bool) -> None:
        (client.submit_batch_set if write else client.submit_batch_get)(keys, chunks)
        while not (ended := client.drain_completions()):
            select.select([client.event_fd()], [], [], 1)
        if not ended[0][1]:
            raise StorageError(f"LMCache failed: {ended[0][2]}")

    return move


def _missing(package: str, write: bool) -> None:
    raise UnavailableError(f"{package} is not installed")


def _empty(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
