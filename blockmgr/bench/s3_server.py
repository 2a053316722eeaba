"""An S3 server on loopback, for benchmarks and tests: MinIO, or moto's where there is no MinIO."""

from __future__ import annotations

import http.client
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from blockmgr.errors import UnavailableError

BUCKET = "cache"
_START_SECONDS = 60


class S3Server:
    """Owns the server's process, with one empty bucket. `variables` lead a client to it. One thread calls it."""

    def __init__(self, directory: Path) -> None:
        fetched = shutil.which("minio", path=os.path.join(sys.prefix, "minio", "bin"))  # By scripts/test.
        if not (program := shutil.which("minio") or fetched or shutil.which("moto_server")):
            raise UnavailableError("minio is not on the PATH; in a checkout, scripts/test fetches it")
        self.is_minio = program.endswith("minio")
        self.port, user, password = _free_port(), "KEY" + secrets.token_hex(8).upper(), secrets.token_hex(16)
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_REGION": "us-east-1",
        }
        (directory / "data" / BUCKET).mkdir(parents=True)
        minio = ["server", "--quiet", "--address", f"127.0.0.1:{self.port}", "--certs-dir", "certs", "data"]
        settings = {
            "MINIO_ROOT_USER": user,
            "MINIO_ROOT_PASSWORD": password,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        with (directory / "log").open("w") as log:
            self.process = subprocess.Popen(
                [program, *(minio if self.is_minio else ["--host", "127.0.0.1", "--port", str(self.port)])],
                cwd=directory,
                env={**os.environ, **settings, "HOME": str(directory)},
                stdout=log,
                stderr=log,
            )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not self._is_ready():
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise UnavailableError(f"the S3 server did not start: {(directory / 'log').read_text()[-500:]}")
                time.sleep(0.05)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def _is_ready(self) -> bool:
        """MinIO takes a directory for a bucket. Moto makes one for whoever asks."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        try:
            connection.request(*(("GET", "/minio/health/cluster") if self.is_minio else ("PUT", f"/{BUCKET}")))
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
