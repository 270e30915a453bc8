"""The samples and augmentations of each training step.

Both are functions of the seed, the stream, the step and the index in the batch. No state is carried between steps, so
any process can compute any part of any step.
"""

import numpy as np

from osrbench.methods.base import Stream, StreamBatch
from osrbench.runtime.devices import BatchLimit, to_device
from osrbench.runtime.seeding import make_generator
from osrbench.training.data.dataset import SubsetDataset
from osrbench.utils.arrays import Array

# Several steps are augmented at once, to amortize the overhead.
BLOCK_LIMIT = BatchLimit(cpu=1 << 21, accelerator=1 << 26)


class BatchLoader:
    """Batches for one stream of a method, cut from an endless sequence of shuffles.

    Attributes:
        selection: The indices in the subset from which batches are drawn.
    """

    def __init__(self, name: str, stream: Stream, dataset: SubsetDataset, seed: int) -> None:
        self._name = name
        self._stream = stream
        self._dataset = dataset
        self._seed = seed
        step_elements = stream.size * dataset.store.elements_per_sample
        self._steps_per_block = max(1, BLOCK_LIMIT.get_element_count(dataset.device) // step_elements)
        self.select_samples(dataset.sampling_indices)

    def select_samples(self, indices: Array) -> None:
        """Draw all further batches from these indices of the subset."""
        self.selection = indices
        self._shuffles: dict[int, Array] = {}
        self._batches: dict[int, StreamBatch] = {}

    def __getitem__(self, step: int) -> StreamBatch:
        if step not in self._batches:
            first_step = step - step % self._steps_per_block  # A resumed run gets the same blocks.
            self._batches = self._load_block(range(first_step, first_step + self._steps_per_block))
        return self._batches.pop(step)

    def _load_block(self, steps: range) -> dict[int, StreamBatch]:
        batch_size = self._stream.size
        store = self._dataset.store
        indices = self._get_indices(steps.start * batch_size, steps.stop * batch_size)
        device_indices = to_device(indices, self._dataset.device)
        batches_by_view = []
        for view_index, view in enumerate(self._stream.views):
            shape = (batch_size, store.get_random_value_count(view))
            generators = (make_generator(self._seed, f"{self._name}/view-{view_index}", step) for step in steps)
            random_values = np.concatenate([generator.random(shape) for generator in generators])
            batches_by_view.append(store.get_view(view, indices, random_values).split(batch_size))
        next_indices = self._get_indices(steps.stop * batch_size, (steps.stop + len(steps)) * batch_size)
        for view in self._stream.views:
            store.prefetch(view, next_indices)
        batches = map(
            StreamBatch,
            zip(*batches_by_view, strict=True),
            device_indices.split(batch_size),
            self._dataset.labels[device_indices].split(batch_size),
        )
        return dict(zip(steps, batches, strict=True))

    def _get_indices(self, start: int, stop: int) -> Array:
        """Return a slice of the endless sequence of shuffles."""
        sample_count = len(self.selection)
        shuffles = {}
        slices = []
        for shuffle_index in range(start // sample_count, (stop - 1) // sample_count + 1):
            shuffle = self._shuffles.get(shuffle_index)
            if shuffle is None:
                shuffle = make_generator(self._seed, f"{self._name}/order", shuffle_index).permutation(self.selection)
            shuffles[shuffle_index] = shuffle
            offset = shuffle_index * sample_count
            slices.append(shuffle[max(0, start - offset) : stop - offset])
        self._shuffles = shuffles
        return np.concatenate(slices)
