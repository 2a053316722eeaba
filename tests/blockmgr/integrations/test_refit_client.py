"""`refit` against a server that only records its routes, for what a real one cannot be made to do on cue."""

import json
import os
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from blockmgr import ConfigError, FormatError, RefitError
from blockmgr.integrations.vllm import refit, tickets
from blockmgr.registry import Registry

UPDATE = ["start_weight_update", "update_weights", "finish_weight_update"]
DRAIN, PAUSE, RESUME = "sleep?level=0&mode=wait", "pause?mode=keep&clear_cache=true", "wake_up?tags=scheduling"


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"is_paused": self.server.paused})

    def do_POST(self):
        server, route = self.server, self.path[1:]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if route == "init_weight_transfer_engine":
            with Registry(body["init_info"]["registry"]) as registry:
                for rank, entry in enumerate(server.entries):
                    registry.put(f"refits/{body['init_info']['ticket']}/{rank}", entry)
        else:
            server.routes.append(route)
        self.answer(*server.update() if route == "update_weights" else (500 if route == server.broken else 200, {}))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Routes) as server:
        server.paused, server.routes, server.broken = False, [], None
        server.entries, server.update = [b"[1, 7, null]"] * 2, lambda: (200, {})
        server.refit = lambda: refit(f"http://127.0.0.1:{server.server_port}", tmp_path, model="policy")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_server_is_paused_only_for_the_update(server):
    assert server.refit() == 7
    assert server.routes == [DRAIN, PAUSE, *UPDATE, RESUME]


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


@pytest.mark.parametrize("answer", [(500, tickets.HALF_WRITTEN), (504, "the proxy gave up")])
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
