"""Which shard of a model a process holds, where its caller has not said."""

from __future__ import annotations

import os

import torch.distributed as dist

from blockmgr.errors import ConfigError


def place_in_job() -> tuple[int, int]:
    """This process's rank and world size: in its process group, or in the one that its launcher has prepared."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else (0, 1)


def shard_of(rank: int | None, world_size: int | None, *, shares: bool) -> tuple[int, int]:
    """A rank of a job may hold any part of the model, so it passes for a lone process only if its caller says so."""
    job_rank, job_size = place_in_job()
    world_size = job_size if world_size is None else world_size
    if rank is None:
        if shares and world_size not in (1, job_size):
            raise ConfigError(
                f"world_size is {world_size!r}, so the ranks' blocks could be mixed up; pass rank= as well"
            )
        rank = job_rank if world_size == job_size else 0
    if type(rank) is not int or type(world_size) is not int or not 0 <= rank < world_size < 1 << 31:
        raise ConfigError(f"rank is {rank!r} and world_size {world_size!r}; ranks are 0 to world_size - 1")
    return rank, world_size


def check_still_alone() -> None:
    """For a manager that took itself for the whole model, because it was made before the process group."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ConfigError(
            "this process joined a process group after its BlockManager was made, so its blocks could be taken for "
            "another rank's; pass rank= and world_size=, which are 0 and 1 for a whole model"
        )
