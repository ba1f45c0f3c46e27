"""A hub for models on the loopback address, for huggingface_hub's own client: commits, tags, logins and uploads."""

import base64
import dataclasses
import hashlib
import http.server
import json
import re
from pathlib import Path
from urllib.parse import unquote

from tests.loopback_server import LoopbackServer

TOKEN = "hf_made_up"
USER = "me"


@dataclasses.dataclass
class Repository:
    private: bool = False
    gated: bool = False
    commits: dict = dataclasses.field(default_factory=dict)  # Files by name, for each commit, oldest first.
    refs: dict = dataclasses.field(default_factory=dict)

    def commit(self, files):
        sha = hashlib.sha1(f"{len(self.commits)}{sorted(files.items())}".encode()).hexdigest()
        self.commits[sha], self.refs["main"] = files, sha
        return sha

    @property
    def files(self):
        return self.commits[self.refs["main"]]


class MockHub(LoopbackServer):
    def __init__(self):
        super().__init__(_Handler)
        self.repositories, self.requests, self.forbidden_files = {}, [], set()

    def publish(self, name, folder, **settings):
        """Commits a folder's files as all of a repository's, and returns the commit."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return self.repositories.setdefault(name, Repository(**settings)).commit(files)

    def weights_requested(self):
        return [path for path in self.requests if path.endswith((".safetensors", ".bin"))]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(path := self.path.partition("?")[0])
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body()))
        parts = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)(?:/(.+))?)?", path)
        name, action, revision, file = parts.groups() if parts else [None] * 4
        repository = self.server.repositories.get(name)
        if not repository or (repository.private and not self.is_logged_in):
            return self.answer({}, 401, "RepoNotFound")
        revision = unquote(revision or "main")
        sha = repository.refs.get(revision, revision)
        if sha not in repository.commits:
            return self.answer({}, 404, "RevisionNotFound")
        files = repository.commits[sha]
        if action == "resolve":
            if repository.gated and not self.is_logged_in:
                return self.answer({}, 401, "GatedRepo")
            if file in self.server.forbidden_files:
                return self.answer({}, 403)
            return self.answer(files[file], sha=sha) if file in files else self.answer({}, 404, "EntryNotFound", sha)
        if action == "commits":
            about = {"authors": [], "date": "2024-01-01T00:00:00.000Z", "title": "", "message": ""}
            return self.answer([{"id": each, **about} for each in reversed(repository.commits)])
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [{"path": each["path"], **mode} for each in json.loads(self.body())["files"]]})
        if action == "commit":
            return self.commit(name, dict(files))
        siblings = [{"rfilename": each} for each in files]
        return self.answer({"id": name, "sha": sha, "private": repository.private, "siblings": siblings})

    do_HEAD = do_POST = do_GET

    @property
    def is_logged_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def create(self, asked):
        if not self.is_logged_in:
            return self.answer({"error": "Invalid username or password."}, 401)
        name = f"{asked.get('organization') or USER}/{asked['name']}"
        exists = name in self.server.repositories
        if not exists:
            private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repositories[name] = Repository(private)
            self.server.repositories[name].commit({".gitattributes": b"\n"})
        return self.answer({"url": f"{self.server.address}/{name}"}, 409 if exists else 200)

    def commit(self, name, files):
        for line in map(json.loads, self.body().splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        sha = self.server.repositories[name].commit(files)
        return self.answer({"commitUrl": f"{self.server.address}/{name}/commit/{sha}", "commitOid": sha})

    def answer(self, content, status=200, error=None, sha=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": sha, "X-Error-Code": error}
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
