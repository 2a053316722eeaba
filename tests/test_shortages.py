"""Whatever runs out, wherever: a typed error or a miss, no copy left running, and all works again afterwards."""

import contextlib
import faulthandler
import gc
import importlib
import json
import logging
import os
import pkgutil
import tempfile
import threading
import time
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch

import blockmgr
from blockmgr import BlockmgrError, CacheClient, LayoutConfig, Publisher, Receiver, TransferEngine, TransferTimeoutError
from blockmgr.transfer.backends.nixl import bindings
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.testing import Seeded, checksum, fill
from blockmgr.transfer.testing.standin import StandIn, kernels
from tests.blockmgr.cache.rig import compute, holds, make_cache, make_kv, prompt, until, wipe
from tests.processes import Child
from tests.shortages import Limit, Shortage
from tests.stalls import stall_kernels
from tests.weights import assert_same, blank, weights

PATIENCE = 40
AT_ONCE = 6  # A run sleeps for most of its time.
BIG = {"inner_dim": 1 << 15}  # 1.5 MiB a block, so that no copy is inline.


class Run(contextlib.ExitStack):
    """One run of a scenario, which takes each of its steps through `step` or `open`."""

    def __init__(self, shortage, path):
        super().__init__()
        self.shortage, self.path, self._jobs = shortage, path, []
        admit = Resources.admit
        Resources.admit = lambda resources, job, timeout: (admit(resources, job, timeout), self._jobs.append(job))

    def step(self, work, wanted=None, *, frees=()):
        """It may fail or miss while something is short, but not for long after. It leaves no copy on `frees`."""
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                result = work()
                failure = None if wanted is None or result == wanted else f"{result!r}, not {wanted!r}"
            except BlockmgrError as error:
                assert self.shortage.struck, f"nothing was short: {error!r}"
                failure = repr(error)
            for job in self._jobs:
                touches = any(layout in (job.request.src, job.request.dst) for layout in frees)
                assert job.completion.released or not touches, "a copy was left running"
            if failure is None:
                return result
            self.shortage.lift()
            assert time.monotonic() < deadline, f"it never recovered: {failure}"
            time.sleep(0.02)

    def open(self, make):
        """What starts during a shortage may do without a tier, so it is closed and made again."""
        struck, opened = self.shortage.struck, self.step(make)
        cold = isinstance(opened, blockmgr.BlockManager) and self.step(opened.stats)["cold_starts"]
        if self.shortage.struck and (cold or not struck):
            self.step(opened.close)
            self.shortage.lift()
            opened = make()
        self.callback(self.step, opened.close)
        return opened

    @contextlib.contextmanager
    def stuck_copies(self):
        self.shortage.lift()
        thawed = threading.Event()
        with pytest.MonkeyPatch.context() as patch:
            stall_kernels(patch, lambda: thawed.wait(120))
            try:
                yield
            finally:
                thawed.set()


def released(handle):
    try:
        return handle.wait(PATIENCE)
    finally:
        assert handle.done(), "it hangs"
        handle.wait_released(PATIENCE)


def times_out(work):
    """As a step: true if the work ends with its deadline."""
    try:
        work()
    except TransferTimeoutError:
        return True


def copies(run, storages):
    config = LayoutConfig(4, 3, 2, 4, 16 if "device" in storages else BIG["inner_dim"], torch.int16, 2)
    shaped = blockmgr.PhysicalLayout.builder(config).fully_contiguous()
    engine = run.open(partial(TransferEngine, staging_bytes=16 << 20))
    assert engine.capabilities == run.step(partial(blockmgr.probe, trials=False))
    build = {"disk": partial(shaped.allocate_disk, run.path / "blocks")}
    here, *others = (run.step((build.get(each) or getattr(shaped, f"allocate_{each}"))().build) for each in storages)
    run.step(partial(fill, here, Seeded(1)))
    for there in others:
        for src, dst, ids, background in ((here, there, [0, 1], True), (there, here, [2, 3], False)):
            copy = partial(engine.copy, src, [0, 1], dst, ids, background=background, by_layer=not background)
            run.step(lambda copy=copy: released(copy()), frees=(src, dst))
        assert checksum(here, [2, 3]) == checksum(here, [0, 1])
        run.step(partial(fill, here, Seeded(2), [2, 3]))
    run.step(lambda: released(engine.copy(here, [0], here, [3], layers=0)), frees=[here])
    run.step(partial(engine.warmup, here, *others))
    run.step(partial(blockmgr.digest, here.view(0)))
    with run.stuck_copies():
        stuck = partial(engine.copy, here, [0, 1], others[-1], [0, 1], timeout=0.02)
        run.step(lambda: times_out(stuck().wait), True)


def on_a_gpu(run):
    run.enter_context(StandIn())
    copies(run, ("device", "pinned", "disk", "system"))


def keys_of(run, cache, seed):
    return run.step(partial(cache.keys, prompt(seed, 2)))


def store(run, cache, keys):
    kv = cache.groups[0].layout

    def work():
        compute(kv, keys, range(len(keys)))
        return released(cache.store(keys, range(len(keys))))

    run.step(work, len(keys), frees=[kv])


def load(run, cache, keys, owner=None):
    """A shortage may cost a block its place in a tier, so the `owner` offers it again after a miss."""
    kv, ids, tries = cache.groups[0].layout, range(len(keys)), []

    def work():
        if tries:
            store(run, owner or cache, keys)
        tries.append(wipe(kv))
        count = released(cache.load(keys[: cache.match(keys, pin="r")], ids[: cache.match(keys)], pin="r"))
        assert holds(kv, keys[:count], ids[:count]), "a wrong block was served"
        return count

    run.step(work, len(keys), frees=[kv])


def tiers(run):
    kv = run.step(partial(make_kv, 2, **BIG))
    options = {"host_bytes": "4MiB", "disk_dir": run.path, "disk_bytes": "16MiB", "weight_version": "v"}
    make = partial(blockmgr.BlockManager, kv, model="m", **options)
    for seed in (1, 2):
        cache = run.open(make)
        first, second = keys_of(run, cache, seed), keys_of(run, cache, seed + 10)
        for keys in (first, second):
            run.step(lambda: (store(run, cache, keys), cache.flush()))  # noqa: B023
        run.step(lambda: released(cache.prefetch(first)))  # noqa: B023
        load(run, cache, first), load(run, cache, second)
        with run.stuck_copies():
            run.step(lambda: cache.load(second, [0, 1], timeout=0.02).wait(PATIENCE), 0)  # noqa: B023
        run.step(cache.check_integrity)
        run.step(cache.clear if seed == 2 else cache.flush)
        run.step(cache.close)


def peers(run):
    options = {"host": 4, "registry": run.path / "registry"}
    owner, reader = (run.open(partial(make_cache, run.step(make_kv), **options)) for _ in range(2))
    keys, more = keys_of(run, owner, 1), keys_of(run, owner, 2)
    store(run, owner, keys), load(run, reader, keys, owner)
    run.step(lambda: store(run, owner, more) or reader.match(more), 2)
    with run.stuck_copies():
        run.step(lambda: reader.load(more, [0, 1], timeout=0.02).wait(PATIENCE) in (0, 2), True)
    run.step(owner.check_integrity), run.step(reader.check_integrity)


def client(run):
    cache = run.open(partial(make_cache, run.step(make_kv), host=4))
    addresses = [run.step(partial(cache.serve, at)) for at in (run.path / "socket", "tcp://127.0.0.1:0")]
    store(run, cache, keys_of(run, cache, 1))
    for address in addresses:
        scheduler = run.open(partial(CacheClient, address, connect_timeout=1))
        keys = keys_of(run, scheduler, 1)
        run.step(partial(scheduler.match, keys, pin="r"), 2)
        run.step(partial(scheduler.unpin, "r"))
    run.step(cache.close)
    run.step(partial(scheduler.match, keys), 0)


def refit(run, **options):
    live, url = blank(weights()), run.path.as_uri()
    publisher = run.open(partial(Publisher, url, model="m", timeout=3, **options))
    receiver = run.open(partial(Receiver, url, model="m", tensors=live, timeout=3))
    versions = iter(range(1, 10_000))

    def both():
        trained = weights(version := next(versions))
        publisher.publish(trained, version=version)
        try:
            assert receiver.update().version == version
        finally:
            if receiver.usable and receiver.version is not None:
                assert_same(live, weights(receiver.version))

    run.step(both), run.step(both)
    run.step(receiver.verify, True)
    run.shortage.lift()
    run.step(partial(times_out, partial(receiver.update, 0.02)), True)
    run.step(partial(times_out, partial(publisher.wait_for_readers, at_least=2, timeout=0.02)), True)


SCENARIOS = {
    "host": partial(copies, storages=("system", "pinned")),
    "disk": partial(copies, storages=("system", "disk")),
    "gpu": on_a_gpu,
    "tiers": tiers,
    "peers": peers,
    "client": client,
    "refit": refit,
    "delta": partial(refit, payload="delta"),
}


class Forker:
    """Has imported everything, and runs each scenario in a child."""

    def __init__(self):
        for module in pkgutil.walk_packages(blockmgr.__path__, "blockmgr."):
            if module.name.split(".")[1] in ("cache", "weights", "registry", "transfer"):
                importlib.import_module(module.name)
        bindings(), torch.set_num_threads(1)
        gc.freeze()  # Or a collection in a child would copy every page of torch's objects.

    def run(self, scenario, shortages):
        """For each shortage, all at once: the sites that the scenario passed, and what went wrong."""
        if scenario == "gpu":
            kernels.library()
        with contextlib.ExitStack() as stack:
            started = [_start(stack, SCENARIOS[scenario], shortage) for shortage in shortages]
            return [_outcome(*each) for each in started]


def _start(stack, scenario, shortage):
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    report = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    os.chmod(directory, 0o777)
    if not (child := os.fork()):
        try:
            faulthandler.dump_traceback_later(2.5 * PATIENCE, exit=True, file=report)
            json.dump(_play(scenario, shortage(), Path(directory) / "own"), report), report.flush()
            os._exit(0)
        finally:
            os._exit(1)
    return child, report


def _outcome(child, report):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    report.seek(0)
    return ([], f"it ended with {status}: {report.read()}") if status else json.load(report)


def _play(scenario, shortage, path):
    faults, log = [], logging.Handler()
    threading.excepthook = lambda raised: faults.append("".join(traceback.format_exception(raised.exc_value)))
    log.emit = lambda record: record.exc_info and logged.append(record.getMessage())
    logging.root.handlers, logged = [log], []
    try:
        path.mkdir()
        with Run(shortage, path) as run:
            try:
                scenario(run)
            except BaseException:
                shortage.lift()
                raise
        shortage.lift()
        until(lambda: not [each for each in threading.enumerate() if each.name.startswith("blockmgr")], 20)
    except Exception:
        shortage.lift()
        faults.append(f"{traceback.format_exc()}\nthreads: {threading.enumerate()}\nlogged: {logged[:3]}")
    return list(shortage.sites), "\n".join(faults)


@pytest.fixture(scope="module")
def forker():
    with Child(Forker) as child:
        yield child


def sweep(forker, scenario, chosen, lasting):
    [(sites, fault)] = forker.run(scenario, [Shortage])
    assert not fault and {site.split()[0] for site in sites} >= {"thread", "descriptor", "mapping"}
    survive(forker, scenario, [partial(Shortage, site, lasting) for site in chosen(sites)])


def survive(forker, scenario, shortages, at_once=AT_ONCE):
    batches = (shortages[start : start + at_once] for start in range(0, len(shortages), at_once))
    faults = [fault for batch in batches for _, fault in forker.run(scenario, batch)]
    assert faults
    if failed := [f"=== {each.args}\n{fault}" for each, fault in zip(shortages, faults, strict=True) if fault]:
        pytest.fail(f"{len(failed)} of {len(faults)} failed\n" + "\n".join(failed), pytrace=False)


@pytest.mark.parametrize(("scenario", "kind"), [("host", "descriptor"), ("host", "thread"), ("tiers", "thread")])
def test_the_first_few_can_fail(forker, scenario, kind):
    sweep(forker, scenario, lambda sites: [site for site in sites if site.startswith(kind)][:3], lasting=True)


@pytest.mark.sweep
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_thread_descriptor_and_allocation_can_fail(forker, scenario, lasting):
    sweep(forker, scenario, list, lasting)


@pytest.mark.sweep
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("kind", "spares"), [("threads", range(14)), ("descriptors", range(1, 80, 4))])
@pytest.mark.parametrize("scenario", ["disk", "tiers", "peers", "client", "refit"])
def test_the_kernels_own_limits_can_be_reached(forker, scenario, kind, spares):
    # All of a user's processes share its limit of threads.
    survive(forker, scenario, [partial(Limit, kind, spare) for spare in spares], 1 if kind == "threads" else AT_ONCE)
