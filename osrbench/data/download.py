"""Resumable, verified downloads, and archive extraction that cannot write outside its directory."""

import hashlib
import http.client
import logging
import shutil
import ssl
import tarfile
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NoReturn, cast

from filelock import FileLock
from tqdm import tqdm

from osrbench import __version__
from osrbench.errors import DataFormatError, DownloadError
from osrbench.utils.filesystem import atomic_directory
from osrbench.utils.progress import format_duration, get_progress_options

CHUNK_BYTES = 1 << 20
TIMEOUT_SECONDS = 60
RETRY_DELAYS_SECONDS = (1, 3)  # Between consecutive attempts that receive no new bytes.
BUSY_DELAYS_SECONDS = (2, 4, 8, 16, 32, 64)  # The same while the server is busy, unless it sends Retry-After.
BUSY_STATUSES = (http.HTTPStatus.TOO_MANY_REQUESTS, http.HTTPStatus.SERVICE_UNAVAILABLE)
MAX_RETRY_AFTER_SECONDS = 600

logger = logging.getLogger(__name__)

_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError, ssl.SSLError)


@dataclass(frozen=True)
class RemoteFile:
    """A downloadable file.

    Attributes:
        url: Its address.
        checksum: Its published checksum, as `ALGORITHM:HEX`.
        size: Its size in bytes, if known.
        alternative: A sentence on another way to get the data, for a host that can be slow.
    """

    url: str
    checksum: str
    size: int | None = None
    alternative: str = ""

    @property
    def name(self) -> str:
        """The file name."""
        return self.url.rpartition("/")[2]

    def matches_checksum(self, path: Path) -> bool:
        """Return whether the local file `path` has this file's checksum."""
        algorithm, _, expected_digest = self.checksum.partition(":")
        digest = hashlib.new(algorithm, usedforsecurity=False)
        with (
            path.open("rb") as stream,
            _make_progress_bar(f"checking {self.name}", path.stat().st_size) as progress_bar,
        ):
            while chunk := stream.read(CHUNK_BYTES):
                digest.update(chunk)
                progress_bar.update(len(chunk))
        return digest.hexdigest() == expected_digest


def download_file(remote: RemoteFile, directory: Path) -> Path:
    """Return the verified local copy of `remote` in `directory`, downloading or resuming it if necessary.

    Raises:
        DownloadError: If the download fails, or the file has the wrong checksum.
    """
    path = directory / remote.name
    manual_hint = f"or fetch {remote.url} yourself and save it as {path}"
    if remote.alternative and not path.exists():
        logger.info("Fetching %s. %s", remote.url, remote.alternative)
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / f".{remote.name}.lock"):
            if not path.exists():
                _download_with_retries(remote, path, manual_hint)
                return path
    if not remote.matches_checksum(path):
        raise DownloadError(f"{path} does not have the published checksum; remove it and try again, {manual_hint}.")
    return path


def extract_archive(archive: Path, directory: Path, root_name: str) -> None:
    """Create `directory/root_name` from a tar archive that holds only regular files and directories under it."""
    with FileLock(directory / f".{root_name}.lock"):  # Another process may be extracting the same archive.
        if not (directory / root_name).exists():
            _extract_members(archive, directory, root_name)


def _extract_members(archive: Path, directory: Path, root_name: str) -> None:
    progress_options = get_progress_options(f"unpacking {archive.name}", "B")
    with (
        archive.open("rb") as file,
        tqdm.wrapattr(file, "read", archive.stat().st_size, **progress_options) as stream,
        wrap_archive_errors(archive),
        tarfile.open(fileobj=cast(BinaryIO, stream), mode="r|*") as tar,
        atomic_directory(directory / root_name) as temp_path,
    ):
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # Millions of headers would take gigabytes.
            parts = PureWindowsPath(member.name).parts  # Splits at both kinds of slash, and keeps a root as a part.
            if len(parts) == 1 and member.isfile() and ":" not in parts[0]:
                continue  # A file beside the directory, such as a list of attributes, is not needed.
            is_inside_root = parts[:1] in ((root_name,), ()) and not any(part == ".." or ":" in part for part in parts)
            if not is_inside_root or not (member.isfile() or member.isdir()):
                raise DataFormatError(
                    f"{archive} holds {member.name!r}, which is not a regular file under {root_name}/; remove it."
                )
            content = tar.extractfile(member)
            if content is not None:
                target = temp_path.joinpath(*parts[1:])
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as target_file:
                    shutil.copyfileobj(content, target_file)


@contextmanager
def wrap_archive_errors(archive: Path) -> Iterator[None]:
    """Convert a failure to read a tar archive to a `DataFormatError`."""
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise DataFormatError(f"{archive} is truncated or is not a tar archive; download it again.") from error


def _download_with_retries(remote: RemoteFile, path: Path, manual_hint: str) -> None:
    partial_path = path.with_name(f"{path.name}.part")
    partial_path.touch()
    max_size = partial_path.stat().st_size
    failure_count = 0
    while True:
        try:
            _resume_download(remote, partial_path)
            break
        except _NETWORK_ERRORS as error:
            size = partial_path.stat().st_size
            failure_count = 0 if size > max_size else failure_count + 1
            max_size = max(max_size, size)
            delay = _get_retry_delay(error, failure_count)
            if delay is None:
                raise DownloadError(
                    f"The download of {remote.name} stopped after {size:,} bytes ({error}); "
                    f"run the command again to resume it, {manual_hint}. {remote.alternative}".rstrip()
                ) from error
            time.sleep(delay)
    if not remote.matches_checksum(partial_path):
        rejected_path = partial_path.replace(path.with_name(f"{path.name}.rejected"))
        raise DownloadError(
            f"The download, kept as {rejected_path}, does not have the published checksum; try again, {manual_hint}."
        )
    partial_path.replace(path)


def _get_retry_delay(error: Exception, failure_count: int) -> float | None:
    """Return the seconds to wait after `failure_count` consecutive attempts without progress, or None to give up."""
    if isinstance(error, urllib.error.HTTPError) and error.code in BUSY_STATUSES:
        if failure_count > len(BUSY_DELAYS_SECONDS):
            return None
        delay = _parse_retry_after(error.headers.get("Retry-After", ""), BUSY_DELAYS_SECONDS[failure_count - 1])
        if delay > MAX_RETRY_AFTER_SECONDS:
            return None
        logger.info("The server is busy; trying again in %s.", format_duration(delay))
        return delay
    is_client_error = isinstance(error, urllib.error.HTTPError) and error.code < 500
    if is_client_error or failure_count > len(RETRY_DELAYS_SECONDS):
        return None
    return (0, *RETRY_DELAYS_SECONDS)[failure_count]


def _parse_retry_after(value: str, default: float) -> float:
    """Convert a Retry-After header, which holds seconds or a date (RFC 9110), to seconds."""
    if value.strip().isdecimal():
        return int(value)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return default


def _resume_download(remote: RemoteFile, partial_path: Path) -> None:
    size = partial_path.stat().st_size
    headers = {"User-Agent": f"osrbench/{__version__}"} | ({"Range": f"bytes={size}-"} if size else {})
    request = urllib.request.Request(remote.url, headers=headers)
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # The file is complete.
            return
        raise
    offset = size if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0  # A server may ignore the range.
    total_size = remote.size if response.length is None else offset + response.length

    with (
        response,
        partial_path.open("r+b") as file,
        _make_progress_bar(remote.name, total_size, offset) as progress_bar,
    ):
        if response.headers.get_content_type() == "text/html":
            raise ConnectionError("the server sent a web page instead of the file")
        file.seek(offset)
        while chunk := response.read1(CHUNK_BYTES):
            # Bytes that were received before are compared and never overwritten, so a wrong response loses none.
            existing = file.read(len(chunk))
            if not chunk.startswith(existing):
                raise ConnectionError(
                    f"the server sent other content than before; if that persists, delete {partial_path}"
                )
            file.write(chunk[len(existing) :])
            progress_bar.update(len(chunk))
        if file.tell() < max(size, total_size or 0):
            raise ConnectionError("the connection closed early")


def _make_progress_bar(description: str, total_bytes: int | None, initial_bytes: int = 0) -> "tqdm[NoReturn]":
    return tqdm(total=total_bytes, initial=initial_bytes, unit_scale=True, **get_progress_options(description, "B"))
