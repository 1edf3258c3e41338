"""A stand-in for the Hub on 127.0.0.1, which serves one folder, counts what it sends, and takes uploads."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPOSITORY = "acme/quantized"
COMMIT = "c0ffee" + "0" * 34


def _etag(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


def _files(folder):
    return {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}


def _sibling(name, file):
    """Weights lie in LFS, where Git's hash is that of a pointer."""
    data, entry = file.read_bytes(), {"rfilename": name, "size": file.stat().st_size}
    if file.suffix in (".safetensors", ".gguf", ".bin", ".pt"):
        entry["lfs"] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 134}
        data = b"a pointer"
    return entry | {"blobId": hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        if refusal := hub.refuse(path):
            self._send(refusal[0], b"{}", **refusal[1])
        elif "/gated" in path:
            self._send(403, b"{}", **{"X-Error-Code": "GatedRepo"})
        elif path.startswith(f"/api/models/{REPOSITORY}/revision/") and not path.endswith((COMMIT, "main")):
            self._send(404, b"{}", **{"X-Error-Code": "RevisionNotFound"})
        elif path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            files = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _etag(file)}
                for name, file in _files(hub.folder).items()
            ]
            self._send(200, json.dumps(files).encode())
        elif path.startswith(f"/api/models/{REPOSITORY}"):
            files = [_sibling(name, file) for name, file in _files(hub.folder).items()]
            self._send(200, json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": files}).encode())
        elif path.startswith(f"/{REPOSITORY}/resolve/{COMMIT}/"):
            # The real Hub sends every request for content on to another address.
            self._send(302, b"", Location="/blob/" + self.path.split("/", 5)[5])
        elif path.startswith("/blob/"):
            data = (hub.folder / path.removeprefix("/blob/")).read_bytes()
            wanted = hub.answers_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            data = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
            data = data[: hub.most_bytes]
            hub.asked_for.add(path.removeprefix("/blob/"))
            hub.sent.append(len(data))
            self._send(206 if wanted else 200, data)
        else:
            self._send(404, b"{}", **{"X-Error-Code": "RepoNotFound"})

    def do_POST(self):
        body, address = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}"
        answer = {"url": f"{address}/{REPOSITORY}"}
        if "/preupload/" in self.path:
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": file["path"], **inline} for file in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            for file in (
                line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"
            ):
                self.server.folder.mkdir(exist_ok=True)
                (self.server.folder / file["path"]).write_bytes(base64.b64decode(file["content"]))
            answer = {"commitUrl": f"{address}/{REPOSITORY}/commit/{COMMIT}", "commitOid": COMMIT}
        self._send(200, json.dumps(answer).encode())

    def do_HEAD(self):
        file = self.server.folder / unquote(self.path.partition("?")[0].split("/", 5)[5])
        self._send(
            200, b"", **{"X-Repo-Commit": COMMIT, "ETag": _etag(file), "Content-Length": file.stat().st_size}
        )

    def _send(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)


@contextmanager
def serving(folder, monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.sent, hub.answers_ranges, hub.most_bytes = folder, [], True, None
        # `refuse(path)` may give a status and headers to answer with.
        hub.asked_for, hub.refuse = set(), lambda path: None
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
