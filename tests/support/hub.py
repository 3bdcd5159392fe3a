"""A loopback fake of the Hugging Face hub, whose repositories are directories."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from hashlib import sha256
from urllib.parse import unquote, urlsplit

from tests.doctor.http_server import serve_http
from tests.support.serving import build_clean_environment

COMMIT = "1f2e" * 10


class FakeHub:
    def __init__(self, root, home):
        self.root = root
        self.home = home
        self.url = None
        self.ranges = True
        self.sent = []  # the path and size of each range response

    def __call__(self, handler, body):
        path = unquote(urlsplit(handler.path).path)
        if (listing_match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/\w+)?", path)) and (
            self.root / listing_match[1]
        ).is_dir():
            directory = self.root / listing_match[1]
            names = sorted(str(file.relative_to(directory)) for file in directory.rglob("*.*"))
            listing = {
                "id": listing_match[1],
                "sha": COMMIT,
                "siblings": [{"rfilename": name} for name in names],
            }
            return (
                200,
                listing,
                ("X-HF-Warning", "unauthenticated; You are sending unauthenticated requests."),
            )
        if resolve_match := re.fullmatch(rf"/([^/]+/[^/]+)/resolve/{COMMIT}/(.+)", path):
            return 302, b"", ("Location", f"/store/{resolve_match[1]}/{resolve_match[2]}")
        file = self.root / path.removeprefix("/store/")
        if not path.startswith("/store/") or not file.is_file():
            return 404, b"", ("X-Error-Code", "EntryNotFound")
        if "Range" not in handler.headers:
            content = file.read_bytes()
            metadata = {
                "ETag": sha256(content).hexdigest(),
                "X-Repo-Commit": COMMIT,
                "Content-Length": len(content),
            }
            return 200, content, *metadata.items()
        first, last = map(int, re.findall(r"\d+", handler.headers["Range"]))
        with file.open("rb") as stream:
            stream.seek(first * self.ranges)
            content = stream.read(last + 1 - first if self.ranges else -1)
        self.sent.append((str(file.relative_to(self.root)), len(content)))
        return (206 if self.ranges else 200) if content else 416, content

    @property
    def environment(self):
        locations = {"HF_ENDPOINT": self.url, "HF_HOME": str(self.home), "NO_PROXY": "127.0.0.1"}
        caches = {"HF_HUB_CACHE": str(self.home / "hub"), "HF_ASSETS_CACHE": str(self.home / "assets")}
        return locations | caches | {"HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}

    def run_turnwright_cli(self, *arguments, offline=False, input=None):
        """Run the CLI with `arguments` in a subprocess, since the hub client reads its settings only once."""
        environment = build_clean_environment(**self.environment | {"HF_HUB_OFFLINE": str(int(offline))})
        command = [sys.executable, "-m", "turnwright", *map(os.fspath, arguments)]
        return subprocess.run(command, env=environment, input=input, capture_output=True, text=True)


@contextmanager
def serve_fake_hub(directory):
    hub = FakeHub(directory / "repositories", directory / "home")
    with serve_http(hub) as hub.url:
        yield hub
