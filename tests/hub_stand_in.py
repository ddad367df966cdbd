"""A stand-in for the part of the Hugging Face hub's HTTP interface through which a data set is read."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "owner/corpus"
TOKEN = "hf_dummy"
_API = re.compile(
    rf"/api/datasets/{REPOSITORY}(/(?P<action>revision|tree|paths-info)/(?P<revision>[^/]+)(/(?P<path>.*))?)?"
)
_RESOLVE = re.compile(rf"/datasets/{REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<path>.*)")


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.commits = {}
        self.main = None
        self.access = "public"  # Or "private", or "gated".
        self.rate_limited = 0  # How many more downloads to refuse.
        self.downloads = []
        self.on_download = lambda: None
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def push(self, files):
        content = self.commits.get(self.main, {}) | files
        self.main = hashlib.sha1(repr(content).encode()).hexdigest()
        self.commits[self.main] = content
        return self.main


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        url = urlsplit(self.path)
        match = _API.fullmatch(url.path) or _RESOLVE.fullmatch(url.path)
        has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not match or (hub.access == "private" and not has_token):
            return self.answer(404 if has_token else 401, X_Error_Code="RepoNotFound")
        commit = hub.main if match["revision"] in (None, "main") else match["revision"]
        if commit not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")

        files = hub.commits[commit]
        path = unquote(match["path"] or "")
        if match.re is _RESOLVE:
            return self.download(commit, path, has_token)
        if match["action"] == "paths-info":
            paths = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
            return self.answer(200, [entry for entry in entries(files) if entry["path"] in paths])
        if match["action"] == "tree":
            below = [entry for entry in entries(files) if entry["path"].startswith(f"{path}/" if path else "")]
            return self.answer(200, below) if below else self.answer(404, X_Error_Code="EntryNotFound")
        return self.answer(200, {"id": REPOSITORY, "sha": commit})

    do_POST = do_GET

    def download(self, commit, path, has_token):
        hub = self.server
        if hub.access == "gated":
            return self.answer(403 if has_token else 401, X_Error_Code="GatedRepo")
        if hub.rate_limited:
            hub.rate_limited -= 1
            return self.answer(429, RateLimit='"resolvers";r=0;t=240')
        hub.downloads.append((commit, path))
        hub.on_download()
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        return self.answer(206, hub.commits[commit][path][first : last + 1])


def entries(files):
    folders = {name.rsplit("/", depth)[0] for name in files for depth in range(1, name.count("/") + 1)}
    for name in sorted(folders):
        yield {"type": "directory", "path": name, "oid": "0" * 40}
    for name, content in files.items():
        yield {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
