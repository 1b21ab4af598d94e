"""A stand-in for the Hugging Face Hub on loopback: just the calls that an upload and a download make."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in"


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def serve(self):
        path, body = unquote(urlsplit(self.path).path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        needs_token = self.command == "POST" or "whoami" in path
        if needs_token and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid user token."}, 401)
        if path == "/api/whoami-v2":
            return self.reply(self.server.account)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'owner'}/{asked['name']}"
            exists = name in self.server.repositories
            if not exists:
                self.server.repositories[name] = {".gitattributes": b""}
                if asked.get("visibility") == "private" or asked.get("private"):  # as the library's version spells it
                    self.server.private.add(name)
            return self.reply({"url": f"{self.server.address}/{name}"}, 409 if exists else 200)
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/\w+/?(.*))?", path)
        if not found or found[1] not in self.server.repositories:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        return self.serve_repository(*found.groups(), body)

    def serve_repository(self, name, call, file, body):
        if call == "commit" and self.server.before_commit:
            if status := self.server.before_commit.pop()(name):
                return self.reply({"error": "The commit is refused."}, status)
        files = self.server.repositories[name]
        commit = digest(repr(files).encode())
        if call == "preupload":
            modes = [
                {"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in json.loads(body)["files"]
            ]
            return self.reply({"files": modes})
        if call == "commit":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "header" and line["value"].get("parentCommit", commit) != commit:
                    return self.reply({"error": "A commit has happened since."}, 412)
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return self.reply({"commitUrl": f"{self.server.address}/{name}/commit/{commit}", "commitOid": commit})
        if call == "tree":
            return self.reply([{"type": "file", "path": k, "size": len(v), "oid": digest(v)} for k, v in files.items()])
        if call == "resolve":
            return self.reply(files[file], ETag=digest(files[file]), X_Repo_Commit=commit)
        siblings = [{"rfilename": path} for path in files]
        return self.reply({"id": name, "sha": commit, "private": name in self.server.private, "siblings": siblings})

    do_GET = do_HEAD = do_POST = serve


class Server(ThreadingHTTPServer):
    def clear(self):
        self.repositories = {}
        self.private = set()  # the names of the repositories that are
        teams = [{"name": "team", "roleInOrg": "contributor"}, {"name": "readers", "roleInOrg": "read"}]
        self.account = {"name": "owner", "orgs": teams}
        self.before_commit = []  # One is called with the name before each commit, and may return an error's status.


@contextmanager
def serving():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
