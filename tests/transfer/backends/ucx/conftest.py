import contextlib
import os
from unittest import mock

import pytest

from blockmgr import TransferEngine
from blockmgr.transfer.backends.ucx.transport.locality import Locality
from blockmgr.transfer.backends.ucx.transport.network import Network
from tests.nodes import ADAPTER


def started(transport, **options):
    with mock.patch.dict(os.environ, UCX_TLS=transport):
        return TransferEngine(require=["UCX"], **options)


@contextlib.contextmanager
def as_over_rdma(*, one_machine=False):
    """Engines that start inside take themselves for ones with an adapter. UCX still copies within this machine."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Network, "choose", lambda *_: Network(("lo",), "127.0.0.1", True)))
        stack.enter_context(mock.patch.object(Network, "variables", lambda _: {"UCX_NET_DEVICES": "lo"}))
        stack.enter_context(mock.patch("blockmgr.runtime.limits.locked_bytes", lambda: None))
        if not one_machine:
            stack.enter_context(mock.patch.object(Locality, "is_this_machine", lambda *_: False))
        yield


TRANSPORTS = {"rdma": "rc,ud"} if ADAPTER else {"one-machine": "all", "tcp": "tcp"}


@pytest.fixture(scope="module", params=TRANSPORTS.values(), ids=list(TRANSPORTS))
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def owner(transport):
    """Engines in this process, whose memory a test can look at. UCX is slow to start, so a module shares them."""
    with started(transport) as engine:
        yield engine


@pytest.fixture(scope="module")
def reader(transport):
    with started(transport) as engine:
        yield engine
