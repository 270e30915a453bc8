import pytest
import torch

from osrbench.methods import Stream
from osrbench.runtime.devices import BatchLimit
from osrbench.training.data.batch_loader import BatchLoader
from tests.helpers.training import make_trainer


@pytest.fixture(scope="module")
def dataset():
    return make_trainer("fixmatch").datasets["unlabelled"]


def test_batch_is_independent_of_earlier_steps_and_block_size(dataset, monkeypatch):
    stream = Stream("unlabelled", ("weak", "strong"), 100)
    sequential_loader = BatchLoader("name", stream, dataset, seed=3)
    expected = [sequential_loader[step] for step in range(90)]
    monkeypatch.setattr("osrbench.training.data.batch_loader.BLOCK_LIMIT", BatchLimit(cpu=1, accelerator=1))
    loader = BatchLoader("name", stream, dataset, seed=3)
    for step in (89, 12, 0, 13):
        torch.testing.assert_close(loader[step], expected[step], rtol=0, atol=0)


def get_first_two_shuffles(dataset, seed):
    loader = BatchLoader("name", Stream("unlabelled", ("plain",), 200), dataset, seed)
    return torch.cat([loader[step].indices for step in range(13)])[: 2 * len(dataset)].view(2, -1)


def test_stream_visits_every_sample_before_repeating(dataset):
    assert get_first_two_shuffles(dataset, 0).sort().values.tolist() == [list(range(1297))] * 2


def test_order_differs_between_shuffles_and_seeds(dataset):
    assert not torch.equal(*get_first_two_shuffles(dataset, 0))
    assert not torch.equal(get_first_two_shuffles(dataset, 0), get_first_two_shuffles(dataset, 1))


def test_repeated_view_is_augmented_independently(dataset):
    assert not torch.equal(*BatchLoader("name", Stream("unlabelled", ("weak", "weak"), 20), dataset, 0)[0].views)


def test_unlabelled_samples_have_no_labels(dataset):
    assert BatchLoader("name", Stream("unlabelled", ("weak",), 20), dataset, 0)[0].labels.unique().tolist() == [-1]
