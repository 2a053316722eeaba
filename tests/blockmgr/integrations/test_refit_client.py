"""`refit` against a server that only records its routes, for what a real one cannot be made to do on cue."""

import contextlib
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from blockmgr import ConfigError, FleetRefitError, FormatError, RefitError
from blockmgr.integrations.vllm import refit, tickets
from blockmgr.registry import Registry
from blockmgr.weights.discovery import Head, ModelDirectory

UPDATE = ["start_weight_update", "update_weights", "finish_weight_update"]
DRAIN, PAUSE, RESUME = "sleep?level=0&mode=wait", "pause?mode=keep&clear_cache=true", "wake_up?tags=scheduling"


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"is_paused": self.server.paused})

    def do_POST(self):
        server, route = self.server, self.path[1:]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if route == "init_weight_transfer_engine":
            server.info = body["init_info"]
            server.fetch()
            with Registry(body["init_info"]["registry"]) as registry:
                for rank, entry in enumerate(server.entries):
                    registry.put(f"refits/{body['init_info']['ticket']}/{rank}", entry)
        else:
            server.routes.append(route)
            server.bodies[route] = body
        self.answer(*server.update() if route == "update_weights" else (500 if route == server.broken else 200, {}))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def recording(registry):
    with HTTPServer(("127.0.0.1", 0), Routes) as server:
        server.paused, server.routes, server.broken, server.fetch = False, [], None, int
        server.entries, server.update = [b"[1, 7, null]"] * 2, lambda: (200, {})
        server.bodies = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.refit = lambda **options: refit(server.url, registry, model="policy", **options)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server(tmp_path):
    with recording(tmp_path) as server:
        yield server


@pytest.fixture
def fleet(tmp_path):
    directory = ModelDirectory(tmp_path, "policy")
    with directory.registry, recording(tmp_path) as a, recording(tmp_path) as b, recording(tmp_path) as c:
        directory.announce(Head("run", 1, 7, [], [], False))
        yield a, b, c


def test_many_servers_fetch_the_newest_version_at_once(fleet, tmp_path):
    together = threading.Barrier(len(fleet), timeout=30)
    for server in fleet:
        server.fetch = together.wait
    urls = [server.url for server in fleet] + [f"{fleet[0].url}/"]
    assert refit(urls, tmp_path, model="policy") == dict.fromkeys(urls, 7)
    for server in fleet:
        assert (server.info["version"], server.routes) == (7, [DRAIN, PAUSE, *UPDATE, RESUME])


def test_a_dead_a_slow_and_a_refusing_server_spoil_no_other(fleet, tmp_path):
    slow, refusing, good = fleet
    served = threading.Event()
    slow.fetch, good.update = lambda: served.wait(30) or 1 / 0, lambda: (served.set(), (200, {}))[1]
    refusing.update = lambda: (500, {"error": {"message": "a wrong shape"}})
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(FleetRefitError, match=rf"2 of 4 .*\n  {dead} did not.*\n.*a wrong shape") as failure:
            refit([dead, *(server.url for server in fleet)], tmp_path, model="policy")
    assert failure.value.versions == {slow.url: 7, good.url: 7}
    assert list(failure.value.errors) == [dead, refusing.url]
    assert all(server.routes[-1] == RESUME for server in fleet)


@pytest.mark.parametrize(
    "wrong",
    [{"server": []}, {"server": ["http://127.0.0.1:1", 2]}, {"running": "abort"}, {"mapping": len}, {"version": 1.5}],
)
def test_bad_options_are_refused_before_any_server_is_called(server, tmp_path, wrong):
    with pytest.raises(ConfigError):
        refit(**{"server": server.url} | wrong, registry=tmp_path, model="policy")
    assert not hasattr(server, "info")


def test_requests_that_are_to_continue_are_not_waited_for(server):
    server.refit(running="continue")
    assert server.routes == [PAUSE, *UPDATE, RESUME]


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ((500, {"error": "Failed to pause."}), "500: Failed to pause. It keeps"),
        ((400, {"detail": "No such mode"}), "400: No such mode. It keeps"),
        ((422, {"detail": [{"loc": ["body"]}]}), "see its log"),
        ((401, {"error": "Unauthorized"}), "api_key="),
    ],
)
def test_no_error_is_json(server, answer, told):
    server.update = lambda: answer
    with pytest.raises(RefitError, match=told) as failure:
        server.refit()
    assert "{" not in str(failure.value)


def test_a_server_is_paused_only_for_the_update(server):
    assert server.refit() == 7
    assert server.routes == [DRAIN, PAUSE, *UPDATE, RESUME]


def test_an_update_names_the_fetch_that_it_is_to_install(server):
    server.refit()
    assert server.bodies["update_weights"] == {"update_info": {"ticket": server.info["ticket"]}}


def test_refits_of_one_server_pause_it_in_turn(server, tmp_path):
    with Registry(tmp_path) as registry, tickets.turn(registry, server.url, "other", 30):
        with pytest.raises(RefitError, match="another refit has kept"):
            server.refit(timeout=0.1)
        assert not server.routes
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: server.refit(), range(4))) == [7] * 4
    assert server.routes == [DRAIN, PAUSE, *UPDATE, RESUME] * 4


def test_a_server_that_its_user_has_paused_stays_so(server):
    server.paused = True
    server.refit()
    assert server.routes == [PAUSE, *UPDATE]


@pytest.mark.parametrize(
    ("entries", "error", "told"),
    [
        ([b"[1, null, null]", b'[1, null, "no room"]'], RefitError, "keeps its weights: no room"),
        ([b"[1, 7, null]", b"[1, 8, null]"], RefitError, "unlike versions"),
        ([], RefitError, "both of them reach"),
        ([b"[2, 7, null]"], FormatError, "one release"),
        ([b"\xff"], FormatError, "one release"),
    ],
)
def test_a_fetch_that_fails_never_pauses_the_server(server, entries, error, told):
    server.entries = entries
    with pytest.raises(error, match=told):
        server.refit()
    assert not server.routes


def test_a_refused_update_is_told_in_plain_words_and_the_server_goes_on(server):
    server.update = lambda: (500, {"error": {"message": 'Call to collective_rpc method failed: a "wrong" shape'}})
    with pytest.raises(RefitError, match=r'with 500: a "wrong" shape\. It keeps its weights$'):
        server.refit()
    assert server.routes[-2:] == ["update_weights", RESUME]


@pytest.mark.parametrize("answer", [(500, {"error": tickets.HALF_WRITTEN}), (504, "the proxy gave up")])
def test_a_server_whose_weights_may_be_half_written_is_left_paused(server, answer):
    server.update = lambda: answer
    with pytest.raises(RefitError, match="left paused") as failure:
        server.refit()
    assert "keeps its weights" not in str(failure.value)
    assert RESUME not in server.routes


@pytest.mark.parametrize("route", ["finish_weight_update", RESUME])
def test_a_failure_after_the_update_says_that_the_weights_are_new(server, route):
    server.broken = route
    with pytest.raises(RefitError, match="It has the new weights"):
        server.refit()


def test_ctrl_c_during_the_update_does_not_leave_the_server_paused(server):
    def update():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return 200, {}

    server.update = update
    with pytest.raises(KeyboardInterrupt):
        server.refit()
    assert server.routes == [DRAIN, PAUSE, *UPDATE, RESUME]


def test_a_server_that_cannot_empty_its_cache_goes_on_with_its_weights(server):
    server.broken = PAUSE
    with pytest.raises(RefitError, match="500"):
        server.refit()
    assert server.routes == [DRAIN, PAUSE, RESUME]


@pytest.fixture
def deaf_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        yield


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_server_on_this_machine_is_reached_without_the_proxy(server, deaf_proxy, host, tmp_path):
    assert refit(f"http://{host}:{server.server_port}", tmp_path, model="policy") == 7


def test_an_error_on_the_way_to_another_machine_names_the_proxy(deaf_proxy, tmp_path):
    with pytest.raises(RefitError, match=r"http_proxy; add server\.invalid to no_proxy"):
        refit("http://server.invalid:8000", tmp_path, model="policy")  # Only the proxy is connected to.


def test_a_trainer_is_told_when_it_cannot_reach_the_server(tmp_path):
    with pytest.raises(ConfigError, match="give its URL"):
        refit("127.0.0.1:8000", tmp_path, model="policy")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(RefitError, match="did not answer /init_weight_transfer_engine"):
            refit(f"http://127.0.0.1:{deaf.getsockname()[1]}", tmp_path, model="policy")
