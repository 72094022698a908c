"""A Hugging Face hub on the loopback address, for the real huggingface_hub."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    """Every repository has the same files and the same commit, as copies of one do."""

    def do_GET(self):
        hub, status, headers = self.server, 200, {"X-Repo-Commit": "c" * 40}
        if "/tree/" in self.path:
            listed = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files]
            body = json.dumps(listed).encode()
        else:
            body = hub.files[name := self.path.partition("/resolve/main/")[2]]
            headers["ETag"] = hashlib.sha256(body).hexdigest()
            if hub.has_ranges and "Range" in self.headers:
                first, last = self.headers["Range"].removeprefix("bytes=").split("-")
                last = int(last or len(body) - 1)
                status, headers["Content-Range"] = 206, f"bytes {first}-{last}/{len(body)}"
                body = body[int(first) : last + 1]
            if self.command == "GET":
                hub.sent.append((name, len(body)))
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(files, cache, monkeypatch):
    """Points huggingface_hub at the hub, and at an empty cache. `hub.sent` has each download's size."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.files, hub.sent, hub.has_ranges, hub.cache = dict(files), [], True, cache
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "DOWNLOAD_CHUNK_SIZE": 1000,
        }
        for name, value in {**settings, "HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(
            huggingface_hub, "list_repo_files", huggingface_hub.HfApi(endpoint).list_repo_files
        )
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
