"""A model hub on the loopback interface, and a process whose hub library talks only to it."""

import hashlib
import json
import multiprocessing
import os
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class MockHub:
    def __init__(self, home):
        self.repos = {}  # id -> {file name: bytes}
        self.gated = set()
        self.refused_files = set()
        self.downloads = []
        self.port = 0
        self._listen()
        # The hub library reads its endpoint at import, so the client is a fresh process.
        context = multiprocessing.get_context("spawn")
        self._client = ProcessPoolExecutor(1, context, initializer=_point_at, initargs=(self.port, str(home)))

    def add(self, repo, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repos[repo] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        return self.repos[repo]

    def load(self, model, revision=None):
        """The name of the loaded pipeline's class."""
        return self._client.submit(_load, model, revision).result()

    @contextmanager
    def unreachable(self):
        self._stop()
        try:
            yield
        finally:
            self._listen()

    def close(self):
        self._client.shutdown()
        self._stop()

    def _listen(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.hub = self
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def _stop(self):
        self._server.shutdown()
        self._server.server_close()


def _point_at(port, home):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_"))]:
        del os.environ[name]
    os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{port}", HF_HOME=home, HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")


def _load(model, revision):
    from hotblocks.loading import load_pipeline, open_checkpoint

    return type(load_pipeline(open_checkpoint(model, revision), None)).__name__


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        request = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not request or request[1] not in hub.repos:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        if request[2] not in (None, "main", COMMIT):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        repo, files = request[1], hub.repos[request[1]]
        if listing:
            content = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self._reply(200, {}, json.dumps(content).encode())
        if repo in hub.gated:
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        name = request[3]
        if name in hub.refused_files:
            return self._reply(403, {})
        if self.command == "GET":
            hub.downloads.append(name)
        self._reply(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name])

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Keep requests out of the test output."""
