import socket
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace

import pytest
import timm
import torch
from filelock import FileLock
from hypothesis import settings

from osrbench.models.pretrained import load_frozen_backbone
from osrbench.splits import make_split
from osrbench.splits.split import build_class_table
from tests.helpers.environment import REPOSITORY, skip_outside_ci
from tests.helpers.flaky_server import FlakyServer

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OSRBENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def block_remote_hosts(monkeypatch):
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost"), f"A test tried to reach {host}."
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture
def file_server(monkeypatch):
    monkeypatch.setattr("osrbench.data.download.RETRY_DELAYS_SECONDS", (0, 0))
    with FlakyServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def offline_backbones(monkeypatch):
    """Gives every timm model fixed random weights in place of its pretrained ones."""
    create_model = timm.create_model

    def create_random_model(name, *, pretrained=False, **options):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_random_model)
    yield
    load_frozen_backbone.cache_clear()


@pytest.fixture(scope="session")
def shared_data():
    """The directory of third-party data, which may not be committed."""
    directory = REPOSITORY.parent / "shared" / "data"
    if not directory.is_dir():
        skip_outside_ci("needs the third-party data in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def cifar_directory(shared_data, pytestconfig):
    """The real CIFAR-10 and CIFAR-100, kept in pytest's cache between runs."""
    directory = pytestconfig.cache.mkdir("cifar")
    with FileLock(f"{directory}.lock"):
        if not (directory / "complete").exists():
            subprocess.run([sys.executable, shared_data / "cifar" / "get_cifar.py", directory], check=True)
            (directory / "complete").touch()
    return directory


@pytest.fixture(scope="session")
def inat_directory(shared_data, tmp_path_factory):
    """4,339 real photos of 115 species, in iNat2021's layout and with annotation files."""
    directory = tmp_path_factory.mktemp("inat")
    with tarfile.open(shared_data / "inat2021" / "standin_mini.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def digits_split():
    """The split of the protocol `DIGITS_PROTOCOL` for seed 0."""
    return make_split("digits")


@pytest.fixture(scope="session")
def offset_split(digits_split):
    """A split whose known classes are 2 to 7, like CIFAR-10's."""
    hops = {class_id: 0 if 2 <= class_id <= 7 else 1 for class_id in range(10)}
    return replace(digits_split, classes=build_class_table(digits_split.classes[["id"]], hops))
