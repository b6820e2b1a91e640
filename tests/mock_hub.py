"""A local mock of the part of the Hub's API that uploading and downloading use."""

import base64
import hashlib
import json
import re
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from huggingface_hub import constants

TOKEN = "hf_mock"
USER = "me"
REPO = r"([\w.-]+/[\w.-]+?)"


@dataclass
class Repo:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        return f"{self.commits:040x}"


class MockHub:
    """Each route takes the request's body and the parts of its path, and returns a status and a reply."""

    def __init__(self, url):
        self.url = url
        self.repos = {}
        self.large_files = {}
        self.received = []  # (path, body) of every request
        self.broken = None  # the name of a route that fails
        self.routes = [
            ("POST", "/api/repos/create", self.create),
            ("POST", "/api/validate-yaml", self.validate),
            ("POST", f"/api/models/{REPO}/preupload/main", self.handle_preupload),
            ("POST", rf"/{REPO}\.git/info/lfs/objects/batch", self.handle_batch),
            ("PUT", r"/large/(\w+)", self.handle_store),
            ("POST", f"/api/models/{REPO}/commit/main", self.handle_commit),
            ("GET", rf"/api/models/{REPO}(?:/revision/\w+)?", self.handle_info),
            ("GET", rf"/api/models/{REPO}/tree/\w+", self.handle_tree),
            ("GET", rf"/{REPO}/resolve/\w+/(.+)", self.resolve),
        ]

    def handle_request(self, method, path, token, body):
        self.received.append((path, body))
        for verb, pattern, route in self.routes:
            if verb == method and (match := re.fullmatch(pattern, path)):
                if token != f"Bearer {TOKEN}" and route != self.handle_store:
                    return 401, {"error": "Invalid credentials"}
                if route.__name__.removeprefix("handle_") == self.broken:
                    return 400, {"error": "The stand-in was told to fail"}
                if pattern.count(REPO) and match[1] not in self.repos:
                    return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
                return route(body, *match.groups())
        return 404, {"error": "Not found"}

    def create(self, body):
        request_body = json.loads(body)
        name = f"{request_body['organization'] or USER}/{request_body['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(
            name, Repo(request_body.get("visibility") == "private" or bool(request_body.get("private")))
        )
        return status, {"url": f"{self.url}/{name}"}

    def validate(self, body):
        metadata = yaml.safe_load(json.loads(body)["content"].split("---")[1])
        if re.fullmatch(REPO, metadata.get("base_model", "no/base")):
            return 200, {}
        return 400, {"errors": [{"message": "base_model is not a model id"}]}

    def handle_preupload(self, body, name):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = ["lfs" if path.endswith((".safetensors", ".gguf")) else "regular" for path in paths]
        files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]
        return 200, {"files": files}

    def handle_batch(self, body, name):
        objects = json.loads(body)["objects"]
        for item in objects:
            if item["oid"] not in self.large_files:
                item["actions"] = {"upload": {"href": f"{self.url}/large/{item['oid']}"}}
        return 200, {"objects": objects}

    def handle_store(self, body, oid):
        self.large_files[hashlib.sha256(body).hexdigest()] = body
        return 200, {}

    def handle_commit(self, body, name):
        repo = self.repos[name]
        for line in map(json.loads, body.splitlines()[1:]):
            file = line["value"]
            small = line["key"] == "file"
            repo.files[file["path"]] = base64.b64decode(file["content"]) if small else self.large_files[file["oid"]]
        repo.commits += 1
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}

    def handle_info(self, body, name):
        repo = self.repos[name]
        siblings = [{"rfilename": path} for path in repo.files]
        return 200, {"id": name, "private": repo.private, "sha": repo.sha, "siblings": siblings}

    def handle_tree(self, body, name):
        files = self.repos[name].files.items()
        return 200, [
            {"type": "file", "path": path, "size": len(data), "oid": _compute_etag(data)} for path, data in files
        ]

    def resolve(self, body, name, path):
        repo = self.repos[name]
        if path not in repo.files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha}
        return 200, repo.files[path], {"ETag": _compute_etag(repo.files[path]), "X-Repo-Commit": repo.sha}


def _compute_etag(data):
    return hashlib.sha1(data).hexdigest()


class _HubRequestHandler(BaseHTTPRequestHandler):
    def send_reply(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        method = self.command.replace("HEAD", "GET")
        path = unquote(urlsplit(self.path).path)
        status, reply, *headers = self.server.hub.handle_request(method, path, self.headers["Authorization"], body)
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in dict(*headers, **{"Content-Length": len(data), "Content-Type": "application/json"}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = send_reply

    def log_message(self, *arguments):
        pass


@contextmanager
def run_mock_hub():
    """Within the block, huggingface_hub uses only this server, logged in as its user, with a temporary cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _HubRequestHandler)
    url = f"http://127.0.0.1:{server.server_port}"
    server.hub = MockHub(url)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server, tempfile.TemporaryDirectory() as cache, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", cache)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        try:
            yield server.hub
        finally:
            server.shutdown()
