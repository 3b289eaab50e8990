"""Fetching a public file from a server on loopback that has bad moments."""

import hashlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from reprotrain.recipes.text import downloads

from reprotrain import ReprotrainError

CONTENT = b"one line\n" * 1000


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            reply = server.replies.pop(0) if server.replies else 200
            self.send_response(200 if reply == "cut" else reply)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write(CONTENT[:100] if reply == "cut" else CONTENT)

    monkeypatch.setattr(downloads, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies = 0, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(server):
    url, sha256 = f"http://127.0.0.1:{server.server_port}/a", hashlib.sha256(CONTENT).hexdigest()
    return downloads.download(url, sha256, Path("cache/a"), "FOLDER/a").read_bytes()


def test_it_tries_again_and_clears_what_a_kill_has_left(server):
    Path("cache").mkdir()
    Path("cache/.a.partial").write_text("half")
    server.replies = ["cut", 503]
    assert fetch(server) == CONTENT and not [*Path("cache").glob("*partial")]


@pytest.mark.parametrize(
    ("replies", "said"), [(["cut"] * 3, "cut, 8,900 bytes before the end"), ([404], "404")]
)
def test_a_lasting_fault_is_named(server, replies, said):
    server.replies = list(replies)
    with pytest.raises(ReprotrainError, match=said):
        fetch(server)
    assert server.requests == len(replies) and not Path("cache/a").exists()


def test_many_that_want_a_file_download_it_once(server):
    with ThreadPoolExecutor(4) as pool:
        assert {*pool.map(fetch, [server] * 4)} == {CONTENT}
    assert server.requests == 1
