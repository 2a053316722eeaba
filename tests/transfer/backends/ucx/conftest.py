import os
from unittest import mock

import pytest

from blockmgr import TransferEngine


def started(transport, **options):
    with mock.patch.dict(os.environ, UCX_TLS=transport):
        return TransferEngine(require=["UCX"], **options)


@pytest.fixture(scope="module", params=["all", "tcp"], ids=["one-machine", "tcp"])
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
