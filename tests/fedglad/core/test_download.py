import gzip
import hashlib
import os

import pytest

from fedglad.core import download as downloads
from fedglad.core.download import download
from fedglad.core.errors import InputError
from fedglad.events import ignore
from tests.downloads import CONTENT, serving  # noqa: F401 (a fixture)

MD5 = hashlib.md5(CONTENT).hexdigest()


@pytest.mark.parametrize("headers", [{}, {"Content-Length": None}])
def test_fetches_once_and_finishes_the_bar(server, tmp_path, headers, capfd):
    server.headers, path, events = headers, tmp_path / "new" / "file", []
    for _ in range(2):
        download(server.url, path, MD5, events.append)
    assert path.read_bytes() == CONTENT
    assert len(server.requested) == 1
    assert [event.done == event.total for event in events] == [False] * (len(events) - 1) + [True]
    assert events[0].done < len(CONTENT) <= events[-1].done
    assert capfd.readouterr() == ("", "")


def test_a_gzip_file_stays_compressed(server, tmp_path):
    server.body, server.headers = gzip.compress(CONTENT), {"Content-Encoding": "gzip"}
    download(server.url, tmp_path / "file.gz", hashlib.md5(server.body).hexdigest(), ignore)
    assert (tmp_path / "file.gz").read_bytes() == server.body


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"body": b"<html>Quota exceeded</html>"}, "MD5 checksum"),
        ({"status": 404}, "404"),
        ({"headers": {"Content-Length": 2 * len(CONTENT)}}, "Connection broken"),
        ({"headers": {"Content-Length": 2 * len(CONTENT)}, "stall": True}, "timed out"),
        ({"headers": {"Content-Length": 2**40}}, "larger than the limit"),
    ],
)
def test_bad_replies_are_explained_and_leave_nothing(server, tmp_path, monkeypatch, reply, cause):
    vars(server).update(reply)
    if server.stall:
        monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(InputError, match=cause) as caught:
        download(server.url, tmp_path / "file", MD5, ignore)
    assert f"save it as {tmp_path / 'file'}" in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_an_interrupt_leaves_nothing(server, tmp_path):
    def interrupt(event):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        download(server.url, tmp_path / "file", MD5, interrupt)
    assert not list(tmp_path.iterdir())


def test_only_old_scratch_files_are_removed(server, tmp_path):
    old, recent, users = (tmp_path / f".partial-{name}.pkl" for name in ("a" * 12, "b" * 12, "notes"))
    for path in (old, recent, users):
        path.touch()
    for path in (old, users):
        os.utime(path, (0, 0))
    download(server.url, tmp_path / "file", MD5, ignore)
    assert set(tmp_path.iterdir()) == {recent, users, tmp_path / "file"}
