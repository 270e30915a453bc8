import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from torchvision.transforms.functional import to_tensor

from osrbench.features.cache import FeatureCache
from osrbench.splits import make_split
from tests.helpers.files import make_image_bytes, truncate_file, write_class_directories
from tests.helpers.models import CountingFlatten, evaluate_small_model, make_mlp

IMAGE_KEYS = [f"image {index}" for index in range(50)]
TRIAL_IMAGE_COUNT = 4  # Run to find the head and to compute the model's key.


def test_concurrent_runs_compute_each_image_once():
    computed_indices = []

    def compute(indices):
        computed_indices.extend(indices)
        time.sleep(0.2)
        yield {"features": indices.astype(np.float32)}

    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(lambda _: FeatureCache("key").get_or_compute(IMAGE_KEYS, compute, ""), range(2)))
    assert computed_indices == list(range(50))
    assert [result["features"].tolist() for result in results] == [list(range(50))] * 2


def test_unwritable_cache_raises(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("OSRBENCH_CACHE", "file/cache")
    with pytest.raises(ValueError, match="set OSRBENCH_CACHE to another directory"):
        FeatureCache("key").get_or_compute(IMAGE_KEYS, None, "")


class TestModelCache:
    @pytest.fixture(autouse=True)
    def fill_cache(self, empty_working_directory):
        write_class_directories("photos", "abc", 12)
        self.split = make_split("folder", data="photos", unknown="c")
        self.model = make_mlp(in_features=108, num_classes=2)
        assert self.count_computed_images() == 36

    def count_computed_images(self, split=None, **options):
        CountingFlatten.image_count = 0
        self.record = evaluate_small_model(self.model, split or self.split, **options)
        return CountingFlatten.image_count - TRIAL_IMAGE_COUNT

    def test_repeated_run_gives_same_results_from_cache(self):
        expected = self.record.results
        assert self.count_computed_images() == 0
        assert self.record.results == expected

    def test_other_rules_and_splits_share_cache(self):
        assert self.count_computed_images(rules="knn:k=2") == 0
        assert self.count_computed_images(make_split("folder", data="photos", unknown="a", seed=1)) == 0

    def test_changed_transform_invalidates(self):
        assert self.count_computed_images(transform=lambda image: to_tensor(image) ** 2) == 36
        assert self.count_computed_images(transform=lambda image: to_tensor(image) ** 3) == 36

    def test_changed_image_with_same_mtime_invalidates(self):
        path = Path("photos/a/0.png")
        status = path.stat()
        path.write_bytes(make_image_bytes("another"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert self.count_computed_images() == 1

    def test_truncated_shard_is_recomputed(self):
        expected = [result.value for result in self.record.results]
        for path in Path("cache").rglob("*.npy"):
            truncate_file(path, 100)
        assert self.count_computed_images() == 36
        assert [result.value for result in self.record.results] == pytest.approx(expected)

    def test_changed_code_invalidates(self):
        self.model[1].register_forward_hook(lambda _layer, _inputs, output: output + 1)
        assert self.count_computed_images() == 36

    def test_changed_weight_invalidates(self):
        self.model[1].weight.data[0, 0] += 1e-6
        assert self.count_computed_images() == 36


def test_failed_write_names_cache(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(ValueError, match=r"The cache .* \(No space left on device\).*OSRBENCH_CACHE"):
        FeatureCache("full").get_or_compute(["a"], lambda _: [{"features": np.zeros((1, 2))}], "test")
