"""SeaweedFS on loopback: a real S3 server, which checks signatures."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

SEAWEEDFS = pytest.param("seaweedfs", marks=pytest.mark.slow)
"""As a test's scheme, it stands for `s3://` on this server."""
KEYS = {"access_key_id": "reader", "secret_access_key": "s3cr3t/of+the=reader"}
BUCKET = "corpus"
PUBLIC = "public"
"""The folder of the bucket that may be read without keys."""

_IDENTITIES = [
    {
        "name": "reader",
        "credentials": [
            {"accessKey": KEYS["access_key_id"], "secretKey": KEYS["secret_access_key"]}
        ],
        "actions": ["Admin", "Read", "List", "Write"],
    },
    {"name": "anonymous", "actions": [f"Read:{BUCKET}/{PUBLIC}/*", f"List:{BUCKET}/{PUBLIC}/*"]},
]
_PARTS = ("master", "volume", "filer", "s3")
_PORTS = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
# The server takes the shell's place, and is killed by its id when its input ends. So it cannot
# outlive the tests, however they end.
_UNTIL_INPUT_ENDS = 'exec 3<&0; (read _ <&3; kill -9 $$) & exec "$@"'
_START_SECONDS = 120


@contextmanager
def running_seaweedfs(folder):
    """Gives the URL of the S3 gateway. The server keeps its data and its log in `folder`."""
    (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    flags = ports | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.telemetry.url": "",
        "master.peers": "none",
        "volume.minFreeSpace": 0,
        "dir": ".",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [_program(), "-logtostderr", "server", *(f"-{k}={v}" for k, v in flags.items())]
    with ExitStack() as stack:
        for part in _PARTS:  # No flag moves these sockets.
            own = Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            stack.callback(own.unlink, missing_ok=True)
        process = subprocess.Popen(
            ["sh", "-c", _UNTIL_INPUT_ENDS, "sh", *command],
            cwd=folder,
            env={"HOME": folder, "TMPDIR": folder},  # It would take up any AWS keys.
            stdin=subprocess.PIPE,
            stdout=stack.enter_context(open(folder / "log", "w")),
            stderr=subprocess.STDOUT,
        )
        _wait_for(stack.enter_context(process), ports["s3.port"], folder / "log")
        yield f"http://127.0.0.1:{ports['s3.port']}"


def _program():
    beside_python = Path(sys.prefix, "seaweedfs/bin/weed")
    if found := shutil.which(beside_python) or shutil.which("weed"):
        return found
    raise FileNotFoundError(
        f"These tests need SeaweedFS, but there is no {beside_python} and no `weed` on PATH. "
        "`make test` installs it, and so does "
        f"`micromamba create --prefix {beside_python.parents[1]} --channel conda-forge seaweedfs`."
    )


def _free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def _wait_for(process, port, log):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with closing(socket.socket()) as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.05)
    raise RuntimeError(f"SeaweedFS did not start. Its log ends:\n{log.read_text()[-3000:]}")
