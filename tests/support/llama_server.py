"""llama.cpp's real server, started on loopback."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import pytest
from parts import ROOT

PROGRAM = shutil.which("llama-server", path=ROOT / ".llama.cpp/bin") or shutil.which("llama-server")
needs_llama_server = pytest.mark.skipif(
    not PROGRAM, reason="llama-server is not installed. .ci/run installs conda-forge's, with micromamba."
)


@contextmanager
def llama_server(log, *arguments):
    """Yield the base URL of a server that has loaded its model."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [PROGRAM, *map(str, arguments), "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(port):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _is_ready(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    with suppress(OSError):
        connection.request("GET", "/health")
        status = connection.getresponse().status
        connection.close()
        return status == 200
    return False
