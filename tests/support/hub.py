"""A stand-in for the Hugging Face hub, on loopback, for its real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "owner/name"


class Hub(ThreadingHTTPServer):
    """Serves one model, whose commits are folders."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.downloaded = {}, None, []
        self.answering = threading.Event()
        self.answering.set()

    def push(self, folder):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if not hub.answering.is_set():
            hub.answering.wait()
            return
        if not (parts := re.search(rf"{NAME}/?(\w*)/?(\w*)/?([^?]*)", self.path)):
            return self.send_error(404)
        action, revision, name = parts.groups()
        files = hub.commits[commit := revision if revision in hub.commits else hub.main]
        status, headers = 200, {"X-Repo-Commit": commit}
        if action == "tree":
            listed = [{"path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()]
            body = json.dumps([entry | {"type": "file"} for entry in listed]).encode()
        elif action != "resolve":
            body = json.dumps({"id": NAME, "sha": commit}).encode()
        elif name not in files:
            status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        else:
            body, headers["ETag"] = files[name], digest(files[name])
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(part[1]) : int(part[2]) + 1]
            elif self.command == "GET":
                hub.downloaded.append(name)
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def local_hub(cache, monkeypatch):
    """For this process, and those that it starts."""
    from huggingface_hub import constants, hf_api

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": cache, "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        try:
            yield hub
        finally:
            hub.answering.set()
            hub.shutdown()
