"""Downloads, from a stand-in for the hub on the loopback interface."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def export_from(trained, tmp_path):
    trained.export(source := tmp_path / "source")

    class Hub(BaseHTTPRequestHandler):
        head = FIRST

        def do_HEAD(self, with_body=False):
            if "/resolve/" not in self.path:
                self.send_error(404)
                return
            _, _, name, _, revision, file = self.path.partition("?")[0].split("/", 5)
            commit = Hub.head if revision == "main" else revision
            if with_body and name == "model":
                Hub.head = SECOND  # someone pushes between two of our downloads
            is_there = (source / file).exists() and commit == FIRST
            content = (source / file).read_bytes() if is_there else b""
            self.send_response(403 if name == "forbidden" else 200 if is_there else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            if not is_there and name != "forbidden":
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            if with_body:
                self.wfile.write(b"" if name == "cut" else content)

        def do_GET(self):
            self.do_HEAD(with_body=True)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def export(name, **variables):
            variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
            variables |= {
                "HF_HUB_CACHE": str(tmp_path / "hub"),
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            }
            out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
            command = [sys.executable, "-m", "gpt1_jax", "export", f"someone/{name}", out]
            return subprocess.run(
                command, env=os.environ | variables, capture_output=True, text=True
            )

        yield export
        server.shutdown()


def test_all_files_come_from_one_commit_and_then_need_no_network(export_from):
    assert (
        export_from("model").returncode == export_from("model", HF_HUB_OFFLINE="1").returncode == 0
    )


@pytest.mark.parametrize("name, message", [("forbidden", "HTTP 403"), ("cut", "again to retry")])
def test_failures_name_their_cause(export_from, name, message):
    done = export_from(name)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
