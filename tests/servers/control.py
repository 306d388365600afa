"""Starting the file server, and telling it how to misbehave."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    """With names in lower case."""
    time: float
    """When it arrived, in seconds."""
    status: int
    start: int
    size: int
    """The answer offered `size` bytes of the file, from `start`."""
    waiting: int
    """How many requests were unanswered when it arrived, itself included."""
    body: str


class Server:
    """Serves a folder from a process of its own, as a web server, as buckets and as the Hub.

    With `folder/corpus/a.txt`, these name the same file:

        fl.read(f"{server.url}/corpus/a.txt")
        fl.read("s3://corpus/a.txt", storage_options=server.options("s3"))  # Or "gs", "az".
    """

    def __init__(self, folder, **settings):
        self.folder = Path(folder)
        self._process = subprocess.Popen(
            [sys.executable, "-S", str(Path(__file__).with_name("serve.py")), str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.url = json.loads(self._process.stdout.readline())
        self.set(**settings)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._process.communicate()  # It ends with its input, so it cannot outlive this process.

    def options(self, scheme):
        """The `storage_options` that lead a scheme here, with dummy keys."""
        return {
            "s3": {"endpoint": self.url, "access_key_id": "test", "secret_access_key": "test"},
            "gs": {"base_url": self.url, "bearer_token": "test"},
            "az": {"endpoint": self.url, "account_name": "test", "account_key": "dGVzdA=="},
            "hf": {"endpoint": self.url},
            "http": {},
        }[scheme]

    def set(self, **settings):
        """Change `latency` (seconds a request), or turn off `ranges`, `lengths` or `etags`.

        `failing` is the share of requests that get a 429, 500 or 503, a cut body or a hang-up.
        `largest` is the most bytes that the Hub's CDN sends in one answer. With `region`, only
        requests that are signed for that region of S3 are served.
        """
        self._ask("set", **settings)

    def inject(self, match="", *, times=1, skip=0, **fault):
        """Spoil `times` requests whose target holds `match`, after letting `skip` of them pass.

        A fault is `status=` with optional `headers=` and `body=`; `cut=n`, which hangs up after
        n bytes of the body; or `stall=n`, which falls silent after n bytes. With -1 for n, not
        even the headers are sent. Faults are used up in the order that they were given.
        """
        self._ask("inject", match=match, times=times, skip=skip, **fault)

    def publish(self, repo, folder, *, revision="main", token=None):
        """Make `folder` a commit of a data set on the Hub, and return the commit's hash."""
        return self._ask("publish", repo=repo, folder=str(folder), revision=revision, token=token)

    def expire_links(self):
        """End the life of the download links that the Hub has handed out."""
        self._ask("expire_links")

    def requests(self):
        """The requests since the last call."""
        return [Request(**each) for each in self._ask("requests")]

    def reset(self):
        """Forget settings, faults and requests."""
        self._ask("reset")

    def _ask(self, command, **arguments):
        print(json.dumps([command, arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())
