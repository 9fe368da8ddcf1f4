"""A hub on loopback with one model, `owner/model`, which notes what is asked of it."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "b" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply(200, json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode())
        data = files[name := path.split("/", 5)[-1]]
        if not (wanted := self.headers.get("Range")):
            self.server.whole += [name] * (self.command == "GET")
            return self.reply(200, data)
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        self.server.parts.append(path)
        self.server.furthest = max(self.server.furthest, last)
        return self.reply(
            206, bytes(last + 1 - first) if self.server.lies(first, self.headers) else data[first : last + 1]
        )

    do_HEAD = do_GET

    def reply(self, status, body):
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def open_hub(folder, lies=lambda offset, headers: False):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.whole, server.parts, server.furthest, server.lies = [], [], 0, lies
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
