"""Ctrl-C at any moment of a copy leaves an engine that works, and no memory held."""

import threading

import pytest
import torch

from blockmgr import LayoutConfig, TransferEngine
from blockmgr.transfer.engine import resources_of
from blockmgr.transfer.testing.strategies import LayoutSpec
from tests.interrupting import at_every_step

CONFIG = LayoutConfig(4, 2, 2, 16, 8192, torch.float16, 2)  # 1 MiB a block, so that two are not copied inline.
ORDER = "block outer page head dim"


@pytest.mark.parametrize("storage", ["system", "disk"])
@pytest.mark.parametrize("cancel", [False, True])
def test_ctrl_c_in_a_copy_leaves_nothing_held(tmp_path, storage, cancel):
    src, dst = LayoutSpec(CONFIG, ORDER, "system").build(), LayoutSpec(CONFIG, ORDER, storage).build(tmp_path)
    with TransferEngine() as engine:
        resources, handles = resources_of(engine), []

        def copy():
            handles.append(engine.copy(src, [0, 1], dst, [2, 3]))
            handles[-1].add_done_callback(lambda _: None)
            handles[-1].cancel() if cancel else handles[-1].wait()

        digests = engine.copy(src, [0, 1], dst, [2, 3]).wait().digests
        for _ in at_every_step(copy):
            while handles:
                handles.pop().wait_released(30)
            assert all(job.completion.released for job in resources.jobs.copy())
            assert resources.staging.in_use == 0
        assert engine.copy(src, [0, 1], dst, [2, 3], expect=digests).wait().verified


def test_ctrl_c_in_close_leaves_an_engine_that_closes():
    src, dst = (LayoutSpec(CONFIG, ORDER, "system").build() for _ in range(2))
    before = set(threading.enumerate())

    def start():
        engine = TransferEngine()
        return engine, engine.copy(src, [0, 1], dst, [2, 3])

    engine, handle = start()
    for _ in at_every_step(lambda: engine.close(cancel=True)):  # noqa: B023
        engine.close()
        assert handle.released()
        assert set(threading.enumerate()) <= before
        engine, handle = start()
    engine.close()
