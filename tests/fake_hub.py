"""A fake of the Hugging Face hub on a local port, for its real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def commit_of(revision):
    return revision if len(revision) == 40 else hashlib.sha1(revision.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        about = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        name, revision, file = (
            about or re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path)
        ).groups()
        commit = commit_of(revision or "main")
        revisions = {commit_of(key): files for key, files in hub.repositories.get(name, {}).items()}
        if commit not in revisions:
            return self.answer(404, b"", "RevisionNotFound" if revisions else "RepoNotFound")
        if about:
            siblings = [{"rfilename": own} for own in revisions[commit]]
            return self.answer(
                200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
            )
        if name in hub.gated:
            return self.answer(401, b"", "GatedRepo")
        if file not in revisions[commit]:
            return self.answer(404, b"", "EntryNotFound", commit)
        if self.command == "GET":
            hub.downloads.append(file)
        return self.answer(200, revisions[commit][file], commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body, error="", commit=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        for key, value in (headers | {"X-Error-Code": error, "X-Repo-Commit": commit}).items():
            if value != "":
                self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    """`repositories` maps a name to its revisions, and those to their files' bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repositories, hub.gated, hub.requests, hub.downloads = {}, set(), [], []
        hub.address = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
