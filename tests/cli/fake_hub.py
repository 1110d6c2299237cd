"""A Hugging Face hub on a local port, with a cache of its own."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import yaml


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def revision_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


def answer(repositories, path):
    """The files of the repository that `path` asks about, and the body of the reply."""
    for name, files in repositories.items():
        api = "/api/" + (name if name.startswith("datasets/") else f"models/{name}")
        if re.fullmatch(f"{api}(/revision/.*)?", path):
            card = re.match("---(.*?)---", files.get("README.md", ""), re.DOTALL)
            siblings = [{"rfilename": file} for file in files]
            info = {"id": name, "sha": revision_of(files), "siblings": siblings}
            return files, json.dumps(info | {"cardData": card and yaml.safe_load(card[1])})
        if re.fullmatch(f"{api}/tree/[^/]*", path):
            entries = [
                {"type": "file", "path": file, "size": len(as_bytes(content)), "oid": "0" * 40}
                for file, content in files.items()
            ]
            return files, json.dumps(entries)
        if path.startswith((api, f"/{name}/resolve/")):
            return files, files.get(path.partition("/resolve/")[2].partition("/")[2])
    return None, None


@contextmanager
def fake_hub(folder, repositories):
    """Serve {name: {file: content}}, which the test may change. Yields the requests so far."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.command, self.path))
            files, body = answer(repositories, self.path.partition("?")[0])
            self.send_response(404 if body is None else 200)
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound" if files else "RepoNotFound")
            body = as_bytes(body or "")
            self.send_header("X-Repo-Commit", revision_of(files))
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        try:
            with (
                mock.patch.multiple("huggingface_hub.constants", **settings),
                mock.patch("huggingface_hub.hf_api.api.endpoint", address),
            ):
                yield requests
        finally:
            server.shutdown()
