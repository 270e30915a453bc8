"""The interface between a method and the trainer. A method has no knowledge of devices, processes or files."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from osrbench.models import Network
from osrbench.registry import Registry
from osrbench.settings import Settings
from osrbench.tasks import OSSL
from osrbench.utils.arrays import Array

# Takes a subset and a view, and returns the EMA network's `predict` for every sample of that subset.
PredictSubsetFn = Callable[[str, str], Mapping[str, Tensor]]
T = TypeVar("T")
ForwardFn = Callable[[Tensor], tuple[Tensor, ...]]
Columns = Mapping[str, Array]


class MethodContext(NamedTuple):
    """What a method is built from.

    Attributes:
        network: The untrained backbone and classifier.
        num_classes: The number of known classes.
        subset_sizes: The number of samples in "labelled" and "unlabelled", for state that is kept by sample.
        batch_sizes: The number of samples of each subset in one step.
        epochs: The number of epochs.
        ancestor_taxa: For each rank above the classes, from fine to coarse, the taxon index of each class.
        num_novel_classes: The number of unknown classes.
        separate_passes: Whether `Method.passes` runs a forward pass for each view.
        seed: The seed for anything that does not use PyTorch's generator.
        total_steps: The number of steps.
        unlabelled_has_known: Whether the unlabelled subset holds known classes too.
    """

    network: Network
    num_classes: int
    subset_sizes: Mapping[str, int]
    batch_sizes: Mapping[str, int]
    epochs: int = 1
    ancestor_taxa: Sequence[Array] = ()
    num_novel_classes: int = 0
    separate_passes: bool = False
    seed: int = 0
    total_steps: int = 1
    unlabelled_has_known: bool = True


class Stream(NamedTuple):
    """A request for `size` samples of `subset` at each step, in each of `views`. Views are augmented independently."""

    subset: str
    views: tuple[str, ...]
    size: int


class StreamBatch(NamedTuple):
    """One stream's samples for one step.

    Attributes:
        views: One batch of inputs for each of the stream's views.
        indices: The samples' indices in their subset, shape (N,).
        labels: Their logit columns, shape (N,). They are -1 in the unlabelled subset.
    """

    views: tuple[Tensor, ...]
    indices: Tensor
    labels: Tensor


class DeviceCounters(NamedTuple):
    """The step and the epoch as tensors on the device, which keep advancing while a CUDA graph is replayed."""

    step: Tensor
    epoch: Tensor


class Batch(NamedTuple):
    """The input of one training step.

    Attributes:
        streams: The samples, under the names that `Method.streams` returned.
        step: The step, from 0.
        epoch: The epoch on the scale of the published recipe, however short the run is.
        clock: The same two numbers on the device.
    """

    streams: Mapping[str, StreamBatch]
    step: int
    epoch: int
    clock: DeviceCounters


class Losses(NamedTuple):
    """A step's two scalar losses. GGR rectifies the gradient of `auxiliary` against that of `supervised`."""

    supervised: Tensor
    auxiliary: Tensor


class Method(nn.Module):
    """Base class of methods. A subclass implements `streams` and `losses`.

    Keep state in buffers, so that it moves between devices and is saved with the weights.

    Args:
        settings: An instance of the type of `defaults`, with the user's overrides.
        context: The network, and the sizes of the data.

    Attributes:
        task: The name of the task that it trains on.
        other_tasks: The names of any further tasks that it trains on.
        defaults: Its default settings.
        own_score: The NAME of a `score:NAME` column from `predict` by which it is evaluated, if it has one.
        default_rule: The rule by which it is evaluated otherwise.
        budget_settings: The settings that change how many samples a step takes, and therefore modify the budget.
        uses_teacher: Whether it calls `run_teacher`.
        fits_on_outputs: Whether `postprocess_outputs` needs the labelled subset's outputs.
        is_deterministic: Whether its outputs are the same for every seed.
        warmup_epochs: The number of epochs before its auxiliary loss includes pseudo-labels.
        logged_values: What `log` received during the current step.
    """

    task: ClassVar[str] = OSSL.name
    other_tasks: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[Settings] = Settings()
    own_score: str | None = None
    default_rule: ClassVar[str] = "msp"
    budget_settings: ClassVar[tuple[str, ...]] = ()
    uses_teacher: ClassVar[bool] = False
    fits_on_outputs: ClassVar[bool] = False
    is_deterministic: ClassVar[bool] = False
    warmup_epochs: int = 0

    def __init__(self, settings: Any, context: MethodContext) -> None:
        super().__init__()
        self.settings = settings
        self.context = context
        self.network = context.network
        self.logged_values: dict[str, Tensor] = {}

    def streams(self) -> Mapping[str, Stream]:
        """Declare the samples that each step needs.

        Returns:
            The streams, under names of your choice. A method without any is not trained.
        """
        raise NotImplementedError

    def losses(self, batch: Batch) -> Losses:
        """Compute one step's losses.

        Args:
            batch: The samples of each stream.

        Returns:
            The supervised and the auxiliary loss, as scalar tensors.
        """
        raise NotImplementedError

    def phase(self, step: int, epoch: int) -> Hashable:
        """Return everything that `losses` derives from `batch.step` and `batch.epoch`.

        Args:
            step: The step.
            epoch: The epoch.

        Returns:
            Any hashable value. Consecutive steps with an equal value may be replayed from one CUDA graph.
        """
        return ()

    def start_epoch(self, epoch: int, predict_subset: PredictSubsetFn) -> Mapping[str, Tensor]:
        """Optionally restrict streams to some of their samples, before the first step of an epoch.

        Args:
            epoch: The epoch.
            predict_subset: Runs the EMA network on a subset, in a view.

        Returns:
            For each stream to restrict, the indices in its subset to draw from. An empty tensor changes nothing.
        """
        return {}

    def predict(self, images: Tensor) -> dict[str, Tensor]:
        """Compute the outputs for a batch, in evaluation mode.

        Args:
            images: N inputs.

        Returns:
            Columns of an outputs file, such as `features`, `logits` and `score:NAME`, each with N rows.
        """
        features, logits = self.network(images)
        return {"features": features, "logits": logits}

    def postprocess_outputs(
        self, outputs: Mapping[str, Columns], labels: Array
    ) -> tuple[Mapping[str, Columns], Columns]:
        """Derive the final outputs after training. Nothing may be fitted on the val or the test subset.

        Args:
            outputs: The results of `predict`, by subset.
            labels: The labelled subset's logit columns.

        Returns:
            The outputs to evaluate, by subset, and the `weight` and `bias` that map their features to their logits.
        """
        if "features" not in next(iter(outputs.values())):
            return outputs, {}
        return outputs, {name: values.cpu().numpy() for name, values in self.network.classifier.state_dict().items()}

    def get_feature_norm(self) -> nn.Module:
        """Return the module between the network's body and the features of `predict`, which an export includes."""
        return nn.Identity()

    def log(self, **values: Tensor) -> None:
        """Add values to the training curves, from within `losses`. No device is synchronized.

        Args:
            **values: Tensors by column name. Each is averaged, so a mask gives its rate.
        """
        self.logged_values |= {name: value.detach().float().mean() for name, value in values.items()}

    def log_losses(self, terms: Mapping[str, Tensor]) -> None:
        """Log each term as the column `NAME_loss`."""
        self.log(**{f"{name}_loss": value for name, value in terms.items()})

    def set_teacher(self, teacher: Self) -> None:
        """Give the method the trainer's moving average of itself, which does not become one of its modules."""
        self._teachers = (teacher,)

    @torch.no_grad()
    def run_teacher(self, function: Callable[[Self], T]) -> T:
        """Call `function` on the moving average of this method, in training mode and without gradients.

        Args:
            function: Takes the teacher. Its batch norm uses the batch's statistics, which evaluation never sees.

        Returns:
            The function's result.
        """
        (teacher,) = self._teachers
        try:
            return function(teacher.train())
        finally:
            teacher.eval()

    def passes(
        self, function: ForwardFn, *views: Tensor, targets_only: Collection[int] = ()
    ) -> list[tuple[Tensor, ...]]:
        """Run `function` on several views, in one shared forward pass or in separate ones, as the recipe says.

        Args:
            function: Maps a batch to a tuple of tensors with one row for each sample, as `self.network` does.
            *views: The batches.
            targets_only: The indices of the views that only supply targets. Separate passes skip their gradients.

        Returns:
            The tuple of results for each view.
        """
        if not self.context.separate_passes:
            return in_one_pass(function, *views)
        results = []
        for index, view in enumerate(views):
            with torch.no_grad() if index in targets_only else nullcontext():
                results.append(function(view))
        return results

    def stream(self, subset: str, *views: str) -> Stream:
        """Declare a stream with the recipe's batch size.

        Args:
            subset: "labelled" or "unlabelled".
            *views: The views of each sample, such as "weak" and "strong".

        Returns:
            The stream.
        """
        return Stream(subset, views, self.context.batch_sizes[subset])


def in_one_pass(function: ForwardFn, *views: Tensor) -> list[tuple[Tensor, ...]]:
    """Run `function` on the concatenated views, which therefore share their batch-norm statistics.

    Args:
        function: Maps a batch to a tuple of tensors with one row for each sample.
        *views: The batches.

    Returns:
        The tuple of results for each view.
    """
    batch_sizes = [len(view) for view in views]
    results = function(torch.cat(views))
    return list(zip(*(result.split(batch_sizes) for result in results), strict=True))


@contextmanager
def freeze_batch_norm_stats(module: nn.Module) -> Iterator[None]:
    """Let batch norm use the batch's statistics without updating its running ones."""
    momenta = {
        layer: layer.momentum for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)
    }
    try:
        for layer in momenta:
            layer.momentum = 0
        yield
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum


# Its entries are subclasses of `Method`, and gradient strategies that are applied to a base method.
METHODS: Registry[Any] = Registry("method", "osrbench.methods", entry_point_group="osrbench.methods")
register = METHODS.register
