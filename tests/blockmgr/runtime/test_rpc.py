import asyncio
import contextlib
import os
import queue
import socket
import stat
import subprocess
import sys
import threading
import time
import tracemalloc
from typing import Annotated, Literal, NamedTuple
from unittest import mock

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmgr.errors import CapacityError, ConfigError, FormatError, PeerError, TransferTimeoutError
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.runtime.rpc import connection as connection_module
from blockmgr.runtime.threads import WorkerPool

LONG = 60


class Point(NamedTuple):
    x: int
    name: Annotated[str, rpc.Max(4)] | None


class Everything(rpc.Message):
    flag: bool
    ratio: float
    way: Literal["in", "out"]
    keys: Annotated[list[bytes | int], rpc.Max(3)]
    points: list[Point]
    pair: tuple[int, bytes] | None


class Echo(rpc.Call[bytes]):
    data: bytes


class Later(rpc.Call[int]):
    pass


class News(rpc.Message):
    text: str


@pytest.fixture
def pool():
    pool = WorkerPool("test", 1)
    yield pool
    pool.close(time.monotonic() + LONG)


@pytest.fixture
def loop():
    loop = rpc.EventLoop("test")
    yield loop
    loop.close()


@pytest.fixture(params=["unix", "tcp"])
def server(request, loop, tmp_path):
    deep = tmp_path / ("deep" * 40)  # Longer than the kernel lets a socket's path be.
    deep.mkdir()
    server = rpc.RpcServer(loop, deep / "socket" if request.param == "unix" else "tcp://127.0.0.1:0")
    server.serve(Echo, lambda message, _: message.data)
    yield server
    server.close()


@pytest.fixture
def client(server):
    with contextlib.closing(rpc.BlockingConnection(server.address)) as client:
        yield client


def on_loop(loop, work):
    return asyncio.run_coroutine_threadsafe(work(), loop.raw).result(LONG)


ints = st.integers(-(2**63), 2**64 - 1)
everythings = st.builds(
    Everything,
    st.booleans(),
    st.floats(allow_nan=False),
    st.sampled_from(["in", "out"]),
    st.lists(st.binary() | ints, max_size=3),
    st.lists(st.builds(Point, ints, st.none() | st.text(st.characters(), max_size=4))),
    st.none() | st.tuples(ints, st.binary()),
)


@given(everythings)
def test_a_message_comes_back_equal(message):
    assert rpc.decode(Everything, rpc.encode(message)) == message


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        (0, 1, "flag is not bool"),
        (1, float("nan"), "ratio is not float"),
        (2, "up", "way is not"),
        (3, [b""] * 4, "keys has a length of 4, over the limit of 3"),
        (3, [1.5], "an item of keys"),
        (3, {"a": 1}, "max_map_len"),
        (4, [[1, "toolong"]], "name has a length of 7"),
        (4, [[1, None]] * 1025, "over the limit of 1,024"),
        (4, [[True, None]], "x is not int"),
        (5, [1], "pair does not have 2 fields"),
    ],
)
def test_a_field_that_breaks_its_annotation_is_named(field, value, named):
    fields = [True, 1, "in", [], [], None]
    rpc.decode(Everything, msgpack.packb(fields))
    fields[field] = value
    with pytest.raises(FormatError, match=named):
        rpc.decode(Everything, msgpack.packb(fields))


@given(everythings, st.integers(0), st.binary(max_size=3))
def test_damaged_bytes_give_a_message_or_a_format_error(message, at, junk):
    body = rpc.encode(message)
    at %= len(body)
    try:
        assert isinstance(rpc.decode(Everything, body[:at] + junk + body[at + 1 :]), Everything)
    except FormatError as error:
        assert "Everything" in str(error)


@pytest.mark.parametrize("shape", [(8 << 20,), (2048, 4096)], ids=["flat", "nested"])
def test_millions_of_items_are_refused_before_they_are_built(shape):
    body = b"\xc0"
    for count in reversed(shape):
        body = b"\xdd" + count.to_bytes(4, "big") + body * count
    tracemalloc.start()
    try:
        with pytest.raises(FormatError):
            rpc.decode(Everything, body)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_what_no_message_can_hold_is_refused_before_it_is_sent(client):
    for data in (object(), 2**64, bytes(rpc.MAX_MESSAGE_BYTES)):
        with pytest.raises(ConfigError, match="a message"):
            client.call(Echo(data))
    with pytest.raises(FormatError, match="data is not bytes"):
        client.call(Echo("text")).wait(LONG)
    assert client.call(Echo(b"ok")).wait(LONG) == b"ok"


def test_calls_of_any_size_get_their_own_replies(loop, server, client):
    async def ask():
        connection = rpc.Connection(loop, server.where, "the server")
        with contextlib.closing(connection):
            return await asyncio.gather(*(connection.call(Echo(data)) for data in sent))

    sent = [os.urandom(size) for size in (0, 5, 8 << 20, 65536, 1)]
    replies = [client.call(Echo(data)) for data in sent]
    assert [reply.wait(LONG) for reply in reversed(replies)] == sent[::-1]
    assert on_loop(loop, ask) == sent


def test_a_late_reply_holds_up_no_other_and_can_still_be_had(server, client, pool):
    completion = Completion()
    server.serve(Later, lambda *_: TransferHandle(completion), pool=pool)
    late = client.call(Later())
    with pytest.raises(TransferTimeoutError):
        late.wait(0.01)
    assert client.call(Echo(b"next")).wait(LONG) == b"next" and not late.done()
    completion.end(7)
    assert late.wait(LONG) == 7


@pytest.mark.parametrize("inline", [True, False], ids=["loop", "pool"])
def test_a_handlers_failure_is_a_typed_error(server, client, pool, inline):
    pool = None if inline else pool
    for raised, seen, text in (
        (CapacityError("no room"), CapacityError, "no room"),
        (KeyError("a bug"), PeerError, "KeyError"),
        (SystemExit(), PeerError, "SystemExit"),
        (StopIteration(), PeerError, "StopIteration"),
    ):
        server.serve(Later, mock.Mock(side_effect=raised), "one", pool)
        with pytest.raises(seen, match=text):
            client.call(Later(), "one").wait(LONG)
    server.serve(Later, lambda *_: "no number", "one", pool)
    with pytest.raises(PeerError, match="not a valid int"):
        client.call(Later(), "one").wait(LONG)
    server.withdraw("one")
    with pytest.raises(PeerError, match="serves nothing under 'one/Later'"):
        client.call(Later(), "one").wait(LONG)


def test_unanswered_calls_are_limited(server, client, monkeypatch):
    monkeypatch.setattr(connection_module, "MAX_UNANSWERED", 2)
    server.serve(Later, lambda *_: TransferHandle(Completion()))
    with pytest.raises(CapacityError, match="to answer"):
        [client.call(Later()) for _ in range(3)][-1].wait(LONG)


def test_one_way_messages_arrive_in_order_and_then_the_close(server, client):
    def hear(message, connection):
        heard.put(message.text)
        if message.text == "a":
            connection.on_close(lambda: heard.put("closed"))

    heard = queue.Queue()
    server.serve(News, hear)
    client.call(Echo(b"")).wait(LONG)
    for text in ("a", 5, "b"):
        client.send(News(text))
    client.close()
    assert [heard.get(timeout=LONG) for _ in range(3)] == ["a", "b", "closed"]


def test_a_server_can_call_its_client(loop, server):
    async def ask():
        with contextlib.closing(rpc.Connection(loop, server.where, "the server")) as connection:
            connection.handlers.serve(Echo, lambda message, _: message.data * 2)
            return await connection.call(Echo(b"ab"), "back")

    server.serve(Echo, lambda message, caller: caller.call(message), "back")
    assert on_loop(loop, ask) == b"abab"


def test_a_server_that_closes_fails_its_calls_and_frees_its_address(loop, server, client):
    server.serve(Later, lambda *_: TransferHandle(Completion()))
    unanswered = client.call(Later())
    client.call(Echo(b"")).wait(LONG)
    assert server.address.startswith("tcp://") or stat.S_IMODE(os.stat(server.address).st_mode) == 0o600
    with pytest.raises(ConfigError, match="in use"):
        rpc.RpcServer(loop, server.address)
    server.close()
    with pytest.raises(PeerError, match="died or closed"):
        unanswered.wait(LONG)
    with pytest.raises(PeerError):
        rpc.BlockingConnection(server.address).call(Echo(b"")).wait(LONG)
    rpc.RpcServer(loop, server.address).close()


def test_a_dead_servers_socket_file_is_replaced(loop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("socket")
    rpc.RpcServer(loop, "socket").close()
    assert not os.listdir()


def test_a_server_leaves_its_successors_socket_file_alone(loop, tmp_path):
    first = rpc.RpcServer(loop, tmp_path / "socket")
    os.unlink(first.address)
    second = rpc.RpcServer(loop, first.address)
    first.close()
    assert os.path.exists(second.address)
    second.close()


@pytest.mark.parametrize("address", ["", "tcp://127.0.0.1", "http://127.0.0.1:1", "x" * 200, "a\0", 5])
def test_a_bad_address_is_refused(address):
    with pytest.raises(ConfigError, match="the address is"):
        rpc.BlockingConnection(address)


def test_another_protocol_is_hung_up_on_by_either_end(loop):
    server = rpc.RpcServer(loop, "tcp://127.0.0.1:0")
    for junk in (b"GET /", b"bmkv\1\0\0\0", b"bmkv\2\0\0\0" + b"\xff" * 14):
        with socket.create_connection(server.where, timeout=LONG) as stranger:
            stranger.sendall(junk)
            assert stranger.recv(1) == b""
    server.close()
    with socket.create_server(("127.0.0.1", 0)) as web:
        client = rpc.BlockingConnection(f"tcp://127.0.0.1:{web.getsockname()[1]}")
        with web.accept()[0] as accepted, pytest.raises(PeerError):
            accepted.sendall(b"HTTP/1.1 400 Bad Request\r\n")
            client.call(Echo(b"")).wait(LONG)
    assert client.why_closed == rpc.FOREIGN


def test_ctrl_c_in_mid_read_closes_the_connection(client):
    reply = client.call(Echo(b""))
    with mock.patch.object(client, "_take_frames", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        reply.wait(LONG)
    with pytest.raises(PeerError, match="interrupt"):
        reply.wait(LONG)


def test_hundreds_of_connections_take_no_threads(server):
    threads = threading.active_count()
    clients = [rpc.BlockingConnection(server.address) for _ in range(300)]
    replies = [client.call(Echo(b"%d" % index)) for index, client in enumerate(clients)]
    assert [int(reply.wait(LONG)) for reply in replies] == list(range(300))
    assert threading.active_count() <= threads
    for client in clients:
        client.close()


def test_a_shortage_of_threads_or_descriptors_is_a_typed_error_and_passes(loop, server):
    short = OSError(24, "Too many open files")
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("no thread")), pytest.raises(CapacityError):
        rpc.EventLoop("short")
    with mock.patch("socket.socket.__init__", side_effect=short):
        with pytest.raises(CapacityError, match="ulimit"):
            rpc.RpcServer(loop, "tcp://127.0.0.1:0")
        with pytest.raises(PeerError, match="Too many open files"):
            rpc.BlockingConnection(server.address).call(Echo(b"")).wait(LONG)
    with mock.patch("socket.socket.accept", side_effect=short) as accept:
        reply = (client := rpc.BlockingConnection(server.address)).call(Echo(b"in"))
        while not accept.called:
            time.sleep(0.01)
    assert reply.wait(LONG) == b"in"
    client.close()


def test_it_imports_neither_torch_nor_nixl():
    program = "import sys, blockmgr.runtime.rpc; print({'torch', 'nixl'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
