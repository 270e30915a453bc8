from pathlib import Path

import numpy as np
import pytest

from osrbench.data.sources.folder import ImageFolderSource
from osrbench.training.data.prefetcher import ImagePrefetcher, ResizeSpec
from tests.helpers.files import make_image_bytes, truncate_file, write_class_directories

SAMPLE_IDS = [f"a/{index}.png" for index in range(3)]


@pytest.fixture
def decoded_ids(monkeypatch):
    """Collects the ids of the original images that are decoded."""
    write_class_directories("photos", "a", 3)
    sample_ids = []
    load_image = ImageFolderSource.load_image

    def record_id(source, sample_id, min_size=None):
        sample_ids.append(sample_id)
        return load_image(source, sample_id, min_size)

    monkeypatch.setattr(ImageFolderSource, "load_image", record_id)
    return sample_ids


@pytest.fixture
def load_batch(decoded_ids):
    def load(use_cache=True):
        prefetcher = ImagePrefetcher(ImageFolderSource(data=Path("photos")), SAMPLE_IDS, 48)
        decoded_ids.clear()
        return prefetcher.load_batch((0, 1, 2), ResizeSpec("squash", use_cache=use_cache)).astype(int)

    return load


def test_cached_copy_equals_original(load_batch):
    assert np.array_equal(load_batch(), load_batch(use_cache=False))


def test_full_cache_decodes_originals(load_batch, monkeypatch):
    monkeypatch.setattr("osrbench.training.data.prefetcher.get_free_cache_bytes", lambda: 1000)
    assert np.array_equal(load_batch(), load_batch(use_cache=False))
    assert not list(Path("cache").rglob("*.npy"))


def test_second_load_decodes_no_original(load_batch, decoded_ids):
    assert np.array_equal(load_batch(), load_batch())
    assert not decoded_ids


def test_changed_original_is_resized_again(load_batch):
    before = load_batch()
    Path("photos/a/1.png").write_bytes(make_image_bytes("another"))
    assert (load_batch() == before).all(axis=(1, 2, 3)).tolist() == [True, False, True]


def test_truncated_copy_is_recreated(load_batch, decoded_ids):
    expected = load_batch()
    for path in Path("cache").rglob("*.npy"):
        truncate_file(path, 700)
    assert np.array_equal(load_batch(), expected)
    assert sorted(decoded_ids) == SAMPLE_IDS
