"""As much of the Hugging Face hub as serves a data set's parquet files."""

import hashlib
import http.server
import io
import json

import pyarrow.parquet

from tests.loopback_server import LoopbackServer

COMMIT = "1" * 40


class LocalHub(LoopbackServer):
    def __init__(self):
        super().__init__(_Handler)
        self.files, self.requests = {}, []

    def publish(self, repository, name, rows):
        file = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
        self.files[repository, name] = file.getvalue()

    def pages(self):
        files = self.files.items()
        pages = {f"/datasets/{repository}/resolve/{COMMIT}/{name}": body for (repository, name), body in files}
        for listed in {repository for repository, _ in self.files}:
            names = [name for repository, name in self.files if repository == listed]
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            pages[f"/api/datasets/{listed}/tree/{COMMIT}"] = json.dumps(entries).encode()
            about = {"id": listed, "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
            pages[f"/api/datasets/{listed}/revision/main"] = json.dumps(about).encode()
        return pages


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests.append(self.path)
        body = self.server.pages().get(self.path.partition("?")[0], b"")
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        if not body:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body

    def log_message(self, *_):
        pass
