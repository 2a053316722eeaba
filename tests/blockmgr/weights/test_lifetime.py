"""Ctrl-C, fork and exit with a refit in flight."""

import itertools
import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from blockmgr import ClosedError, Publisher, Receiver, TransferEngine
from tests.interrupting import at_every_step
from tests.processes import Child
from tests.weights import assert_same, blank, outcomes, parts, weights


@pytest.mark.parametrize(
    ("staging", "module"),
    [
        *(("host", f"publish/{module}") for module in ("publisher", "server")),
        *(("host", f"receive/{module}") for module in ("fetcher", "relay", "buffer")),
        *(("in_place", f"receive/{module}") for module in ("receiver", "client")),
    ],
)
def test_ctrl_c_leaves_whole_weights_or_says_so_and_holds_nobody_up(job, monkeypatch, staging, module):
    monkeypatch.setattr("tests.interrupting.OURS", f"/blockmgr/weights/{module}.py")  # Those that hold something.
    trained = {"w": torch.zeros(4, 6)}
    live = parts(blank(trained), 1, 0, 2)
    publisher, receiver = job.publisher(staging=staging, timeout=1000), job.receiver(live, staging=staging)
    versions = itertools.count(1)

    def refit():
        version = next(versions)
        publisher.publish({"w": trained["w"].fill_(version)}, version=version)
        assert receiver.update().version == version

    refit()
    for _ in at_every_step(refit, least=2):
        assert not receiver.usable or (live["w"].tensor == receiver.version).all()
        start = time.monotonic()
        assert outcomes(lambda *_: refit(), [None]) == [None]  # On another thread, which a lock left held would stop.
        assert time.monotonic() - start < 20, "the trainer waited for a lease to run out"
        assert receiver.verify()


class Parent:
    def fork_between_prepare_and_commit(self, url):
        live = blank(weights())
        with Publisher(url, model="m") as publisher, Receiver(url, model="m", tensors=live) as receiver:
            publisher.publish(weights(1), version=1)
            receiver.prepare()
            waiting = threading.Thread(target=publisher.wait_for_readers, kwargs={"at_least": 2})
            waiting.start()
            calls = [receiver.commit, receiver.poll, receiver.update, receiver.verify, publisher.wait_for_readers]
            calls.append(lambda: publisher.publish(weights(2), version=2))
            if not (pid := os.fork()):
                code = 1
                try:
                    for call in calls:
                        with pytest.raises(ClosedError, match="forked"):
                            call()
                    receiver.close()
                    publisher.close()
                    code = 0
                finally:
                    os._exit(code)
            status = os.waitpid(pid, 0)[1]
            receiver.commit()
            with Receiver(url, model="m", tensors=(late := parts(blank(weights()), 1, 0, 2))) as other:
                other.update()
            waiting.join()
        assert_same(live, weights(1))
        assert_same(late, parts(weights(1), 1, 0, 2))
        return status


def test_a_forked_child_is_refused_and_disturbs_nothing(tmp_path):
    with Child(Parent) as parent:
        assert parent.fork_between_prepare_and_commit(tmp_path) == 0


def test_a_closed_engine_ends_refits_before_anything_is_announced(tmp_path):
    with (
        TransferEngine() as engine,
        Publisher(tmp_path, model="m", engine=engine) as publisher,
        Receiver(tmp_path, model="m", tensors=blank(weights()), engine=engine) as receiver,
    ):
        publisher.publish(weights(1), version=1)
        engine.close()
        for call in (lambda: publisher.publish(weights(2), version=2), receiver.update):
            with pytest.raises(ClosedError, match="engine is closed"):
                call()
        assert receiver.poll() == 1


_EXITS = """
import itertools, sys, threading, torch
from blockmgr import BlockmgrError, Publisher, Receiver, TransferEngine
from blockmgr.weights import LocalShard

def refit(staging, busy):
    options = dict(model=staging, staging=staging, engine=engine)
    trained, live = {"w": torch.ones(2000, 2000)}, {"w": LocalShard(torch.zeros(2000, 999), (0, 0), (2000, 2000))}
    publisher, receiver = Publisher(sys.argv[1], **options), Receiver(sys.argv[1], tensors=live, **options)
    try:
        for version in itertools.count():
            publisher.publish(trained, version=version)
            receiver.update()
            busy.set()
    except BlockmgrError:
        pass

engine, events = TransferEngine(), {staging: threading.Event() for staging in ("host", "in_place")}
for pair in events.items():
    threading.Thread(target=refit, args=pair, daemon=True).start()
assert all(busy.wait(100) for busy in events.values())
"""


def test_a_process_exits_cleanly_in_the_middle_of_refits(tmp_path):
    result = subprocess.run([sys.executable, "-c", _EXITS, tmp_path], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


_CRASHES = """
import sys, threading, torch
from blockmgr import Publisher, Receiver

def publisher(model):
    end = Publisher(sys.argv[1], model=model, timeout=1000)
    end.publish({"w": torch.ones(2)}, version=1)
    return end, Receiver(sys.argv[1], model=model, tensors={"w": torch.ones(2)})  # It never takes the version.

def exit_waits_for():
    return sum(each.name == "blockmgr-weights-last" and not each.daemon for each in threading.enumerate())

for count, error in enumerate((KeyboardInterrupt(), SystemExit(0))):
    end, idle = publisher(str(count))
    try:
        raise error
    except BaseException:
        end.close()
    assert exit_waits_for() == count
raise LookupError("after close")
"""


def test_a_trainer_that_fails_exits_without_waiting_for_its_last_version_to_be_read(tmp_path):
    result = subprocess.run([sys.executable, "-c", _CRASHES, tmp_path], capture_output=True, text=True, timeout=200)
    assert result.stderr.rstrip().endswith("LookupError: after close"), result.stderr
