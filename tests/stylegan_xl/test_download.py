import gzip
import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import stylegan_xl
from stylegan_xl import download
from stylegan_xl.download import fetch
from stylegan_xl.errors import CheckpointError, DownloadError
from tests.stylegan_xl.snapshots import assert_same, dumps, official, tiny

CONTENT = bytes(range(256)) * 3000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requested.append(self.path)
        self.send_response(server.status)
        for name, value in ({"Content-Length": len(server.body)} | server.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(server.body)
        if server.stall:
            server.finished.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            body=CONTENT, status=200, headers={}, stall=False, requested=[], finished=threading.Event()
        )
        server.url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("STYLEGAN_XL_MIRROR", server.url)
        monkeypatch.setenv("FEDGLAD_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.mark.parametrize("algorithm", ["md5", "sha256"])
@pytest.mark.parametrize("headers", [{}, {"Content-Length": None}])
def test_fetches_once_and_finishes_the_bar(server, tmp_path, algorithm, headers):
    server.headers, path, steps = headers, tmp_path / "new" / "file", []
    checksum = f"{algorithm}:{hashlib.new(algorithm, CONTENT).hexdigest()}"
    for _ in range(2):
        assert fetch(server.url, path, checksum=checksum, progress=lambda *step: steps.append(step)) == path
    assert path.read_bytes() == CONTENT
    assert len(server.requested) == 1
    assert steps[0][0] < len(CONTENT)
    assert steps[-1] == (len(CONTENT), len(CONTENT))


def test_a_gzip_file_stays_compressed(server, tmp_path):
    server.body, server.headers = gzip.compress(CONTENT), {"Content-Encoding": "gzip"}
    assert fetch(server.url, tmp_path / "file.gz").read_bytes() == server.body


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"body": b"\n<html>Quota exceeded</html>"}, "a web page"),
        ({"body": b""}, "an empty file"),
        ({"status": 404}, "status 404"),
        ({"headers": {"Content-Length": 2 * len(CONTENT)}}, "broke before the end"),
        ({"headers": {"Content-Length": 2 * len(CONTENT)}, "stall": True}, "sent nothing for 0.2 seconds"),
        ({"headers": {"Content-Length": 2**40}}, "larger than the limit"),
        ({}, "md5 checksum is"),
    ],
)
def test_bad_replies_are_explained_and_leave_nothing(server, tmp_path, monkeypatch, reply, cause):
    vars(server).update(reply)
    if server.stall:
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(DownloadError, match=cause) as caught:
        fetch(server.url, tmp_path / "file", checksum="md5:0")
    assert f"save it as {tmp_path / 'file'}" in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_server_that_has_gone(server, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(DownloadError, match="cannot be reached"):
        fetch(server.url, tmp_path / "file")


def test_an_interrupt_leaves_nothing(server, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(server.url, tmp_path / "file", progress=interrupt)
    assert not list(tmp_path.iterdir())


def test_only_old_scratch_files_are_removed(server, tmp_path):
    old, recent, users = (tmp_path / f".partial-{name}.pkl" for name in ("a" * 12, "b" * 12, "notes"))
    for path in (old, recent, users):
        path.touch()
    for path in (old, users):
        os.utime(path, (0, 0))
    fetched = fetch(server.url, tmp_path / "file")
    assert set(tmp_path.iterdir()) == {recent, users, fetched}


def test_official_names_are_downloaded_once(server):
    generator, steps = tiny(), []
    server.body = dumps({"G_ema": official(generator)})
    assert_same(stylegan_xl.load("CIFAR10", progress=lambda done, total: steps.append(done)), generator)
    assert_same(stylegan_xl.resolve("cifar10", seed=1, resolution=64), generator)
    assert server.requested == ["/cifar10.pkl"]
    assert steps[-1] == len(server.body)


def test_half_a_checkpoint_of_unstated_length_is_not_cached(server, tmp_path):
    server.body, server.headers = dumps({"G_ema": official(tiny())})[:5000], {"Content-Length": None}
    with pytest.raises(DownloadError, match=r"\(cifar10.pkl cannot be loaded: it is cut short"):
        stylegan_xl.load("cifar10")
    assert not list((tmp_path / "generators").iterdir())


def test_a_bad_file_placed_by_hand_is_kept_and_named(server, tmp_path):
    placed = tmp_path / "generators" / "ffhq256.pkl"
    placed.parent.mkdir()
    placed.write_text("<html>")
    with pytest.raises(CheckpointError, match=r"web page.*Delete it"):
        stylegan_xl.load("ffhq256")
    assert placed.exists()
