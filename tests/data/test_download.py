import gzip
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from osrbench.data.download import download_file, extract_archive
from osrbench.data.sources import inat2021
from osrbench.errors import DownloadError
from tests.helpers.commands import invoke_cli, run_cli
from tests.helpers.files import make_tar_bytes, read_tree

CONTENT = bytes(range(256)) * 40
DIRECTORY = Path("downloads")
DOWNLOAD_COMMAND = ("download", "inat2021", "val", "--data", "images")


def get_requested_offsets(server):
    return [offset for _, offset in server.requests]


def test_download_resumes_after_dropped_connection(file_server):
    file_server.byte_limits = [1000, 0, 2000, 1, 1, 1]
    assert download_file(file_server.add_file("file", CONTENT), DIRECTORY).read_bytes() == CONTENT
    assert get_requested_offsets(file_server) == [0, 1000, 1000, 3000, 3001, 3002, 3003]


def test_download_reuses_existing_file(file_server):
    remote = file_server.add_file("file", CONTENT)
    for _ in range(2):
        download_file(remote, DIRECTORY)
    assert len(file_server.requests) == 1


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_failed_download_keeps_partial_file_for_next_attempt(file_server, supports_ranges):
    remote = file_server.add_file("file", CONTENT)
    file_server.supports_ranges = supports_ranges
    file_server.byte_limits = [4000, 0, 0, 0]
    with pytest.raises(
        DownloadError, match=f"after 4,000 bytes.*fetch {remote.url} yourself and save it as downloads/file"
    ):
        download_file(remote, DIRECTORY)
    assert not (DIRECTORY / "file").exists()
    assert (DIRECTORY / "file.part").read_bytes() == CONTENT[:4000]
    assert download_file(remote, DIRECTORY).read_bytes() == CONTENT
    assert get_requested_offsets(file_server)[-1] == 4000


def test_download_accepts_complete_partial_file(file_server):
    DIRECTORY.mkdir()
    (DIRECTORY / "file.part").write_bytes(CONTENT)
    assert download_file(file_server.add_file("file", CONTENT), DIRECTORY).read_bytes() == CONTENT


def test_download_with_wrong_checksum_raises_and_restarts(file_server):
    remote = file_server.add_file("file", CONTENT)
    file_server.files["/file"] = CONTENT[::-1]
    with pytest.raises(DownloadError, match="does not have the published checksum"):
        download_file(remote, DIRECTORY)
    assert (DIRECTORY / "file.rejected").read_bytes() == CONTENT[::-1]
    file_server.files["/file"] = CONTENT
    assert download_file(remote, DIRECTORY).read_bytes() == CONTENT


def test_download_verifies_existing_file_without_replacing_it(file_server):
    DIRECTORY.mkdir()
    (DIRECTORY / "file").write_bytes(b"something else")
    with pytest.raises(DownloadError, match="does not have the published checksum"):
        download_file(file_server.add_file("file", CONTENT), DIRECTORY)
    assert (DIRECTORY / "file").read_bytes() == b"something else"
    assert file_server.requests == []


def test_download_does_not_retry_missing_file(file_server):
    remote = file_server.add_file("file", CONTENT)
    with pytest.raises(DownloadError, match="404"):
        download_file(replace(remote, url=f"{remote.url}-missing"), DIRECTORY)
    assert len(file_server.requests) == 1


def test_concurrent_downloads_make_one_request(file_server):
    remote = file_server.add_file("file", CONTENT)
    with ThreadPoolExecutor(4) as executor:
        paths = list(executor.map(lambda _: download_file(remote, DIRECTORY), range(4)))
    assert {path.read_bytes() for path in paths} == {CONTENT}
    assert len(file_server.requests) == 1


@pytest.mark.parametrize(
    "member",
    [{"val/../../out": b"x"}, {"val/..\\..\\out": b"x"}, {"/val/out": b"x"}, {"other/out": b"x"}, {"val/link": ".."}],
)
def test_extract_member_outside_root_raises_and_leaves_nothing(member):
    Path("a.tar.gz").write_bytes(make_tar_bytes({"val/valid": b"x", **member}))
    with pytest.raises(ValueError, match="not a regular file under val/"):
        extract_archive(Path("a.tar.gz"), DIRECTORY, "val")
    assert [path for path in read_tree(".") if path.suffix != ".lock"] == [Path("a.tar.gz")]


def test_extract_truncated_archive_raises_and_leaves_nothing():
    Path("a.tar.gz").write_bytes(make_tar_bytes({"val/a": CONTENT, "val/b": CONTENT[::-1]})[:300])
    with pytest.raises(ValueError, match="truncated"):
        extract_archive(Path("a.tar.gz"), DIRECTORY, "val")
    assert not (DIRECTORY / "val").exists()


@pytest.fixture
def serve_val_archive(file_server, monkeypatch):
    def serve(stated_size):
        remote = file_server.add_file("val.tar.gz", make_tar_bytes({"./val/00001_a/x.jpg": b"x"}))
        monkeypatch.setitem(inat2021.IMAGE_ARCHIVES, "val", replace(remote, size=stated_size))

    return serve


def test_download_command_declined_fetches_nothing(file_server, serve_val_archive):
    serve_val_archive(150_000_000)
    result = invoke_cli(*DOWNLOAD_COMMAND, input="n\n")
    assert "0.1 GB to download" in result.stdout
    assert (result.exit_code, file_server.requests, Path("images").exists()) == (1, [], False)


def test_download_command_extracts_images_once(serve_val_archive):
    serve_val_archive(150_000_000)
    assert "0.1 GB to download" in run_cli(*DOWNLOAD_COMMAND, "--yes").stdout
    assert Path("images/val/00001_a/x.jpg").read_bytes() == b"x"
    assert "GB" not in run_cli(*DOWNLOAD_COMMAND).stdout


def test_download_command_without_disk_space_fails(file_server, serve_val_archive):
    serve_val_archive(10**18)
    assert "free; choose another --data" in invoke_cli(*DOWNLOAD_COMMAND, "--yes").stderr
    assert file_server.requests == []


@pytest.mark.parametrize("headers", [{"Content-Type": "text/html"}, {}])
def test_short_page_does_not_truncate_partial_file(file_server, headers):
    DIRECTORY.mkdir()
    (DIRECTORY / "file.part").write_bytes(CONTENT[:4000])
    file_server.interruptions = [(200, headers, b"<html>Please sign in.</html>")]
    assert download_file(file_server.add_file("file", CONTENT), DIRECTORY).read_bytes() == CONTENT
    assert get_requested_offsets(file_server) == [4000, 4000]


def test_busy_server_is_retried_after_stated_delay_or_backoff(file_server, monkeypatch):
    delays = []
    monkeypatch.setattr("osrbench.data.download.time", SimpleNamespace(sleep=delays.append))
    file_server.interruptions = [(429, {"Retry-After": "30"}, b""), (503, {}, b""), (503, {}, b"")]
    assert download_file(file_server.add_file("file", CONTENT), DIRECTORY).read_bytes() == CONTENT
    assert delays == [30, 4, 8]


def test_extraction_memory_does_not_grow_with_members():
    peaks = []
    for member_count in (500, 5000):
        archive = make_tar_bytes({f"{member_count}/{index}": b"" for index in range(member_count)})
        Path("data.tar").write_bytes(gzip.decompress(archive))  # One compressed block would hold all of the headers.
        tracemalloc.start()
        extract_archive(Path("data.tar"), Path(), str(member_count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_sigterm_removes_partial_directory():
    program = """
import pathlib, signal
from osrbench.cli import main
from osrbench.utils.filesystem import atomic_directory

@main.command()
def unpack():
    with atomic_directory(pathlib.Path("out/data")):
        signal.raise_signal(signal.SIGTERM)

main(["unpack"])
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGTERM
    assert not list(Path().glob("out/*"))
