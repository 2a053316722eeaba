"""Requests take turns at the disk, and none is lost or posted twice."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockmgr.transfer.backends import iodepth
from blockmgr.transfer.backends.iodepth import IoDepthLimiter


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(iodepth, "_PATIENCE_SECONDS", 60)
    return IoDepthLimiter()


def test_each_request_is_posted_once_and_two_are_out_at_most(patient):
    out, seen = set(), []

    def request(number):
        with patient.take(lambda: out.add(number) or seen.append((number, len(out))) or -number) as status:
            threading.Event().wait(0.001)
            out.remove(number)
        return status

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(request, range(100))) == [-number for number in range(100)]
    assert sorted(number for number, _ in seen) == list(range(100))
    assert max(count for _, count in seen) <= 2


def test_a_post_that_fails_on_another_thread_fails_its_own_request_only(patient):
    def request():
        with patient.take(lambda: 1 / 0):
            pass

    with ThreadPoolExecutor(1) as threads, patient.take(int):
        with patient.take(int):
            third = threads.submit(request)
            while not patient._waiting:
                threading.Event().wait(0.001)
        assert isinstance(third.exception(30), ZeroDivisionError)
    assert patient._posted == 0


def test_slow_requests_do_not_hold_back_the_next():
    limit = IoDepthLimiter()
    with limit.take(int), limit.take(int), limit.take(lambda: "posted") as status:
        assert status == "posted"
