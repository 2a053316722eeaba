"""Handles always end, and say when their memory is free."""

import asyncio
import gc
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from blockmgr import (
    ConfigError,
    IntegrityError,
    LayoutConfig,
    TransferCancelledError,
    TransferEngine,
    TransferError,
    TransferTimeoutError,
)
from blockmgr.runtime.handle import Completion
from blockmgr.transfer import resources
from blockmgr.transfer.engine import resources_of
from blockmgr.transfer.job import Job
from blockmgr.transfer.testing import Seeded, checksum, fill, guard_blocks
from blockmgr.transfer.testing.standin import StandIn
from blockmgr.transfer.testing.strategies import LayoutSpec
from tests.oracle import as_bytes
from tests.stalls import intercept_disk

CONFIG = LayoutConfig(16, 3, 2, 16, 4096, torch.float16, 2)  # 256 KiB a layer


def layout(storage="system", directory=None, seed=None):
    built = LayoutSpec(CONFIG, "block outer page head dim", storage).build(directory)
    if seed is not None:
        fill(built, Seeded(seed), range(4) if storage == "disk" else None)
    return built


@pytest.fixture
def disk(tmp_path):
    return layout("disk", tmp_path, seed=1)


class SlowDisk:
    """Holds each request whose first byte is past `after` until `go` is set."""

    def __init__(self, monkeypatch):
        self.go, self.entered, self.after = threading.Event(), threading.Event(), 0

        def held(request):
            if request.spans[0].start > self.after:
                self.entered.set()
                assert self.go.wait(60)

        intercept_disk(monkeypatch, held)


@pytest.fixture
def slow(engine, disk, monkeypatch):
    slow = SlowDisk(monkeypatch)
    yield slow
    slow.go.set()


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_a_stuck_read_ends_at_once_keeps_its_staging_and_never_lands(engine, disk, slow, how, monkeypatch):
    monkeypatch.setattr(resources, "_STUCK_SECONDS", 600)
    dst, staging = layout(seed=2), resources_of(engine).staging
    with guard_blocks(dst, range(16)):
        handle = engine.copy(disk, [0], dst, [0], timeout=1 if how == "timeout" else None)
        assert slow.entered.wait(60)
        if how == "cancel":
            assert not handle.done()
            assert handle.cancel()
        with pytest.raises(TransferCancelledError if how == "cancel" else TransferTimeoutError):
            handle.wait()
        assert (handle.done(), handle.released(), handle.cancel()) == (True, False, False)
        assert staging.in_use
        engine.copy(dst, range(16), layout(), range(16)).wait()
        slow.go.set()
        handle.wait_released(60)
    assert not staging.in_use


@pytest.mark.parametrize("into", ["system", "device"])
def test_a_read_that_never_returns_lets_go_of_its_blocks_but_not_of_its_staging(disk, slow, into, monkeypatch):
    monkeypatch.setattr(resources, "_STUCK_SECONDS", 0.01)
    with StandIn(), TransferEngine() as engine:
        dst, staging = layout(into, seed=2), resources_of(engine).staging
        before = checksum(dst, [0])
        handle = engine.copy(disk, [0], dst, [0])
        assert slow.entered.wait(60) and handle.cancel()
        handle.wait_released(60)
        assert staging.in_use
        slow.go.set()
        deadline = time.monotonic() + 60
        while staging.in_use:
            assert time.monotonic() < deadline
            time.sleep(0.005)
        assert checksum(dst, [0]) == before


def test_a_write_that_never_returns_keeps_its_slots(engine, disk, slow, monkeypatch):
    monkeypatch.setattr(resources, "_STUCK_SECONDS", 0.01)
    handle = engine.copy(layout(), [0], disk, [0])
    assert slow.entered.wait(60) and handle.cancel()
    with pytest.raises(TransferTimeoutError):
        handle.wait_released(0.1)


def test_a_wait_that_times_out_leaves_the_transfer_running(engine, disk, slow):
    handle = engine.copy(disk, [0], layout(), [0])
    with pytest.raises(TransferTimeoutError, match="still running"):
        handle.wait(0.01)
    slow.go.set()
    assert handle.wait().verified
    assert handle.released()


def test_a_queued_copy_that_is_cancelled_is_released_without_its_turn(engine, disk, slow):
    handles = [engine.copy(disk, [0], layout(), [0]) for _ in range(12)]
    handles[-1].cancel()
    assert handles[-1].released()


def test_layers_are_released_in_order_and_only_once_verified(engine, disk, slow):
    dst = layout()
    slow.after = 4096
    handle = engine.copy(disk, [0], dst, [5], by_layer=True)
    handle.wait_layer(0, 60)
    assert checksum(dst, [5], 0) == checksum(disk, [0], 0)
    with pytest.raises(TransferTimeoutError):
        handle.wait_layer(1, 0.01)
    with pytest.raises(ConfigError):
        handle.wait_layer(3)
    slow.go.set()
    handle.stream_wait(layer=2)
    assert checksum(dst, [5]) == checksum(disk, [0])


@pytest.mark.parametrize("plain", [False, True])
def test_a_bad_layer_and_those_after_it_are_never_released(engine, plain):
    src, dst, ids = layout(seed=1), layout(), range(16)
    digests = engine.copy(src, ids, dst, ids).wait().digests
    as_bytes(src.view(1))[3, 0, 0, 0, 0, 0] ^= 1
    expect = [type(d).fromhex(d.hex()) for d in digests] if plain else digests
    handle = engine.copy(src, ids, dst, ids, expect=expect, by_layer=True)
    if not plain:
        handle.wait_layer(0)
    for layer in (0, 1, 2) if plain else (1, 2):
        with pytest.raises(IntegrityError):
            handle.wait_layer(layer)


def test_a_second_bad_layer_does_not_release_the_first(engine):
    src, dst, ids = layout(seed=1), layout(), range(16)
    digests = engine.copy(src, ids, dst, ids).wait().digests
    for layer in (0, 1):
        as_bytes(src.view(layer))[3, 0, 0, 0, 0, 0] ^= 1
    handle = engine.copy(src, ids, dst, ids, expect=digests, by_layer=True)
    handle.wait_released(60)
    with pytest.raises(IntegrityError):
        handle.wait_layer(0)


def test_work_that_ends_just_as_a_waiter_falls_asleep_still_wakes_it():
    completion = Completion()

    def ends_once_looked_at():
        if not (ended := completion.ended):
            completion.end()
        return ended

    waiter = threading.Thread(target=completion.wait_until, args=(ends_once_looked_at, None), daemon=True)
    waiter.start()
    waiter.join(30)
    assert not waiter.is_alive()


def test_await_gives_the_result_and_a_cancelled_task_cancels_the_copy(engine, disk, slow):
    async def main():
        handle = engine.copy(disk, [0], layout(), [0])
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(handle, 0.01)
        with pytest.raises(TransferCancelledError):
            await handle
        handles = [engine.copy(disk, [block], layout(), [0]) for block in range(2)]
        asyncio.get_running_loop().call_later(0.01, slow.go.set)
        return await asyncio.gather(*handles, engine.copy(layout(), [0], layout(), [0]))

    assert [result.verified for result in asyncio.run(main())] == [True, True, False]


def test_callbacks_run_once_even_after_one_that_raises(engine, disk, slow):
    calls, last = [], threading.Event()
    handle, inline = engine.copy(disk, [0], layout(), [0]), engine.copy(layout(), [0], layout(), [0])
    for each in (handle, inline):
        each.add_done_callback(lambda _: 1 / 0)
        each.add_done_callback(sys.exit)
        each.add_done_callback(calls.append)
    handle.add_done_callback(lambda _: last.set(), released=True)
    assert calls == [inline]
    slow.go.set()
    assert last.wait(60)
    assert calls == [inline, handle]


def test_a_fault_in_a_worker_fails_that_transfer_only(engine, disk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Job, "deliver_whole", lambda *_, **__: [][0])
        with pytest.raises(TransferError, match="IndexError"):
            engine.copy(disk, [0], layout(), [0]).wait()
    assert engine.copy(disk, [0], layout(), [0]).wait().verified


def test_many_threads_share_an_engine_with_little_staging(tmp_path):
    src, file, dst = layout(seed=1), layout("disk", tmp_path), layout()

    def round_trip(block):
        for _ in range(5):
            out = engine.copy(src, [block], file, [15 - block], background=block % 2).wait()
            assert engine.copy(file, [15 - block], dst, [block], expect=out.digests).wait().verified

    with TransferEngine(staging_bytes="600 KiB") as engine, ThreadPoolExecutor(8) as pool:
        list(pool.map(round_trip, range(16)))
        assert 0 < resources_of(engine).staging.peak <= 600 << 10
    assert checksum(dst) == checksum(src)


def test_closing_finishes_the_work_and_stops_every_thread(tmp_path):
    before, src, file = set(threading.enumerate()), layout(seed=1), layout("disk", tmp_path)
    with TransferEngine() as engine:
        assert set(threading.enumerate()) <= before
        handle = engine.copy(src, range(16), file, range(16))
    assert handle.wait(0).nbytes == CONFIG.nbytes
    assert set(threading.enumerate()) <= before


def test_closing_with_cancel_ends_what_is_stuck(engine, disk, slow):
    handle = engine.copy(disk, [0], layout(), [0])
    handle.add_done_callback(lambda _: slow.go.set())
    engine.close(cancel=True)
    with pytest.raises(TransferCancelledError, match="closed"):
        handle.wait(0)


def test_a_copy_keeps_its_engine_and_memory_alive_and_no_longer(disk, slow):
    engine, dst = TransferEngine(), layout()
    handle, alive = engine.copy(disk, [0], dst, [0]), [weakref.ref(engine), weakref.ref(dst)]
    del engine, dst
    gc.collect()
    assert all(ref() for ref in alive)
    slow.go.set()
    assert handle.wait().verified
    deadline = time.monotonic() + 30
    while any(ref() for ref in alive):
        assert time.monotonic() < deadline
        gc.collect()


def test_fork_ctrl_c_and_exit_with_copies_in_flight(tmp_path):
    program = """
        import os, pytest, signal, sys, threading, time, torch
        from blockmgr import *
        from tests.stalls import intercept_disk

        F, G = sys.argv[1] + "/f", sys.argv[1] + "/g"
        shape = PhysicalLayout.builder(LayoutConfig(64, 8, 2, 16, 1024, torch.float16)).fully_contiguous()
        a, b, disk = shape.allocate_system().build(), shape.allocate_system().build(), shape.allocate_disk(F).build()
        engine, ids, go = TransferEngine(), range(64), threading.Event()
        intercept_disk(patch := pytest.MonkeyPatch(), lambda _: go.wait())
        handle = engine.copy(a, ids, disk, ids)
        if not os.fork():
            for use in (handle.wait, lambda: engine.copy(a, [0], b, [0])):
                try:
                    use()
                except ClosedError:
                    print("refused", flush=True)
            patch.undo()
            with TransferEngine() as own:
                own.copy(a, ids, b, ids).wait(), own.copy(a, ids, shape.allocate_disk(G).build(), ids).wait()
            sys.exit()
        print(os.wait()[1])
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            handle.wait()
        except KeyboardInterrupt:
            print("interrupted")
        go.set()
        print(handle.wait().nbytes)
        patch.undo()
        for _ in range(50):
            engine.copy(a, ids, b, ids), engine.copy(a, ids, disk, ids)
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program), tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split() == ["refused", "refused", "0", "interrupted", str(32 << 20)]


def test_a_child_can_copy_though_it_was_forked_while_a_thread_was_planning():
    program = """
        import os, signal, threading, types, torch
        from blockmgr import *
        from blockmgr.transfer.plan import Mode, Plan

        inside, go = threading.Event(), threading.Event()
        plan = Plan(types.SimpleNamespace(tobytes=lambda: (inside.set(), go.wait())), 0, Mode.COPY)
        threading.Thread(target=lambda: plan.packed).start(), inside.wait()
        if not os.fork():
            signal.alarm(60)
            kv = PhysicalLayout.builder(LayoutConfig(2, 1, 1, 1, 8, torch.uint8)).fully_contiguous().allocate_system()
            os._exit(TransferEngine().copy(kv.build(), [0], kv.build(), [1]).wait().nbytes)
        go.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True, timeout=120) == "8\n"
