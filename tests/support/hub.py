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
            return self.reply({"name": "owner"})
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'owner'}/{asked['name']}"
            self.server.repositories.setdefault(name, {})
            return self.reply({"url": f"{self.server.address}/{name}"})
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/\w+/?(.*))?", path)
        if not found or found[1] not in self.server.repositories:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        return self.serve_repository(*found.groups(), body)

    def serve_repository(self, name, call, file, body):
        files = self.server.repositories[name]
        commit = digest(repr(files).encode())
        if call == "preupload":
            modes = [
                {"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in json.loads(body)["files"]
            ]
            return self.reply({"files": modes})
        if call == "commit":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return self.reply({"commitUrl": f"{self.server.address}/{name}/commit/{commit}", "commitOid": commit})
        if call == "tree":
            return self.reply([{"type": "file", "path": k, "size": len(v), "oid": digest(v)} for k, v in files.items()])
        if call == "resolve":
            return self.reply(files[file], ETag=digest(files[file]), X_Repo_Commit=commit)
        return self.reply({"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]})

    do_GET = do_HEAD = do_POST = serve


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.address, server.repositories = f"http://127.0.0.1:{server.server_port}", {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
