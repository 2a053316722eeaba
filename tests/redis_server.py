"""A real Redis or Valkey server on loopback, for tests. Import the `redis_server` fixture, or use the class."""

import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import quote

import pytest


class RedisServer:
    """It saves nothing unless told to, so a restart wipes it."""

    def __init__(self, directory, *, password=None, tls=False, arguments=()):
        self._program = shutil.which("redis-server") or shutil.which("valkey-server")
        if self._program is None:
            pytest.fail("neither redis-server nor valkey-server is installed; run scripts/setup")
        self._directory = Path(directory) / "redis"
        self._directory.mkdir(parents=True, exist_ok=True)
        self._arguments = [*arguments, *(["--requirepass", password] if password else [])]
        self._password = password
        self._process = None
        self.certificate = self._make_certificate() if tls else None
        self.port = None

    @property
    def url(self):
        login = f":{quote(self._password, safe='')}@" if self._password else ""
        if self.certificate:
            return f"rediss://{login}127.0.0.1:{self.port}/0?ssl_ca_certs={quote(str(self.certificate))}"
        return f"redis://{login}127.0.0.1:{self.port}/0"

    def start(self):
        port = self.port
        for _ in range(20):  # another process can take the port between choosing and binding it
            self.port = port or _free_port()
            if self._launch():
                return
        raise RuntimeError(f"the server did not start:\n{(self._directory / 'log').read_text()}")

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        while Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()[0] != "T":
            time.sleep(0.001)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def _launch(self):
        listen = ["--port", str(self.port)]
        if self.certificate:
            listen = ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"]
            listen += ["--tls-cert-file", str(self.certificate), "--tls-key-file", str(self._directory / "key.pem")]
        log = self._directory / "log"
        with log.open("w") as out:
            command = [self._program, "--bind", "127.0.0.1", "--save", "", *listen, *self._arguments]
            self._process = subprocess.Popen(command, cwd=self._directory, stdout=out, stderr=out)
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            if "ready to accept connections" in log.read_text().lower():
                return True
            time.sleep(0.005)
        self.stop()
        return False

    def _make_certificate(self):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test"
        command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
        subprocess.run(command.split(), cwd=self._directory, check=True, capture_output=True)
        return self._directory / "certificate.pem"


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server
