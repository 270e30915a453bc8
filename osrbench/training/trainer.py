"""The training loop: SGD, its schedule, and an exponential moving average (EMA) of the weights."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from osrbench.errors import TrainingError
from osrbench.methods import Batch, Losses, Method
from osrbench.methods.base import DeviceCounters
from osrbench.methods.gradient_strategy import GradientStrategy
from osrbench.runtime import distributed
from osrbench.runtime.devices import BatchLimit
from osrbench.runtime.seeding import make_generator, seed_torch
from osrbench.training.callbacks import Callback
from osrbench.training.cuda_graph import CudaGraphStep
from osrbench.training.data.batch_loader import BatchLoader
from osrbench.training.data.dataset import EVAL_VIEW, SubsetDataset
from osrbench.training.history import MetricsHistory
from osrbench.training.recipes.base import Recipe
from osrbench.training.runtime_config import RuntimeConfig, allow_repeated_backward

PREDICTION_LIMIT = BatchLimit(cpu=1 << 18, accelerator=1 << 22)
FINITE_CHECK_INTERVAL = 32  # Steps between checks of the loss, each of which synchronizes the device.


class Trainer:
    """Trains one method.

    Args:
        method: The method, on the datasets' device.
        strategy: Turns its losses into gradients.
        recipe: The optimizer's settings and schedule, with its steps resolved.
        datasets: The training subsets, by name.
        seed: The seed of batches, augmentations and dropout.
        runtime: The precision and compilation settings, resolved for the device.

    Attributes:
        global_step: The number of steps made so far.
        history: The training curves.
        should_stop: Set by a callback to end `fit` after the current step.
    """

    def __init__(
        self,
        method: Method,
        strategy: GradientStrategy,
        recipe: Recipe,
        datasets: Mapping[str, SubsetDataset],
        seed: int,
        runtime: RuntimeConfig,
    ) -> None:
        device = datasets["labelled"].device
        runtime.prepare_model(method, device)
        self.method = method.train()
        self.strategy = strategy
        self.recipe = recipe
        self.datasets = datasets
        self.seed = seed
        self.runtime = runtime
        self.loaders = {
            name: BatchLoader(name, stream, datasets[stream.subset], seed) for name, stream in method.streams().items()
        }
        self.global_step = 0
        self.history = MetricsHistory(recipe.total_steps)
        self.should_stop = False
        for module in method.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.momentum is not None:
                module.momentum = max(module.momentum, recipe.get_min_running_momentum())

        self._parameters = list(method.parameters())
        self.optimizer = self._create_optimizer(device)
        # The fused step cannot create a momentum for a parameter that gets its first gradient later than the others.
        self._momenta = [torch.zeros_like(parameter) for parameter in self._parameters]
        for parameter, momentum in zip(self._parameters, self._momenta, strict=True):
            self.optimizer.state[parameter]["momentum_buffer"] = momentum
        self._ema_model = copy.deepcopy(method).eval().requires_grad_(False)
        self._ema_parameters = list(self._ema_model.parameters())
        self._is_ema_updated = bool(recipe.get_ema_decay()) or method.uses_teacher
        if method.uses_teacher:
            method.set_teacher(self._ema_model)
        self._update_ema = get_ema_multi_avg_fn(recipe.get_ema_decay())
        self._counters = DeviceCounters(
            *(torch.zeros((), dtype=torch.int64, device=device) for _ in DeviceCounters._fields)
        )
        if runtime.compile:
            method.network.body.compile()
        # Neither callable refers to the trainer, so that its memory is freed without waiting for the cycle collector.
        self.compute_gradients: Callable[[Batch], Losses] = partial(_compute_gradients, method, strategy)
        if runtime.should_use_cuda_graph(method, device):
            self.compute_gradients = CudaGraphStep(
                self.compute_gradients, partial(get_step_phase, method, strategy), device
            )

    def fit(self, callbacks: Sequence[Callback] = ()) -> None:
        """Make the remaining steps.

        Args:
            callbacks: Notified in order at the start, after each step and at the end.

        Raises:
            TrainingError: If the loss or a weight is not finite.
        """
        with ExitStack() as stack:
            for callback in callbacks:
                stack.callback(callback.teardown)
                callback.on_fit_start(self)
            reported_row_count = len(self.history.rows)
            while not self.is_finished and not self.should_stop:
                step = self.global_step
                losses = self.train_step(step)
                if step % FINITE_CHECK_INTERVAL == 0 or self.is_finished:
                    self.check_finite(losses, include_weights=self.is_finished)
                    self.history.read_finished_rows()
                for callback in callbacks:
                    callback.on_step_end(self, losses)
                for row, callback in product(self.history.rows[reported_row_count:], callbacks):
                    callback.on_metrics(self, row)
                reported_row_count = len(self.history.rows)
            for callback in callbacks:
                callback.on_fit_end(self)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Add values that were measured after the current step to the training curves."""
        self.history.read_finished_rows()
        self.history.rows.append({"step": self.global_step, **metrics})

    @property
    def is_finished(self) -> bool:
        """Whether all of the recipe's steps have been made."""
        return self.global_step >= self.recipe.total_steps

    def train_step(self, step: int) -> Losses:
        """Make one optimizer step, and return its detached losses."""
        seed_torch(self.seed, "step", step)
        epoch = self.recipe.get_epoch(step)
        if step == 0 or epoch > self.recipe.get_epoch(step - 1):
            self._start_epoch(step, epoch)
        learning_rate = self.recipe.get_learning_rate(step)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]
        self._counters.step.fill_(step)
        self._counters.epoch.fill_(epoch)
        batch = Batch({name: loader[step] for name, loader in self.loaders.items()}, step, epoch, self._counters)
        with allow_repeated_backward() if self.runtime.compile else nullcontext():
            losses = self.compute_gradients(batch)
        self.optimizer.step()
        if self._is_ema_updated:
            self._update_ema(self._ema_parameters, self._parameters, step)
        self.global_step = step + 1
        self.history.add_step(self.global_step, learning_rate, self.method.logged_values)
        return losses

    def check_finite(self, losses: Losses, *, include_weights: bool) -> None:
        """Raise `TrainingError` if the last step's losses, or optionally any weight, are not finite."""
        tensors = [*losses, *self._parameters] if include_weights else list(losses)
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise TrainingError(f"The loss is no longer finite at step {self.global_step - 1:,}; lower learning_rate.")

    def get_ema_model(self) -> Method:
        """Return the method to evaluate: the EMA weights, if the recipe has them, with the live buffers."""
        # On a CPU, each process's batch norm has seen only its own rows.
        body_buffers = self.method.network.body.buffers()
        distributed.all_reduce_mean([buffer for buffer in body_buffers if buffer.is_floating_point()])
        _copy_tensors(self._ema_model.buffers(), self.method.buffers())
        if not self._is_ema_updated:
            _copy_tensors(self._ema_parameters, self._parameters)
        return self._ema_model

    @torch.no_grad()
    def predict(
        self,
        dataset: SubsetDataset,
        view: str = EVAL_VIEW,
        step: int = 0,
        on_batch_end: Callable[[int], object] = lambda _: None,
    ) -> dict[str, Tensor]:
        """Run the EMA model on every sample. `step` seeds a random view, and `on_batch_end` gets each batch's size."""
        model = self.get_ema_model()
        store = dataset.store
        random_values = make_generator(self.seed, "survey", step).random(
            (len(dataset), store.get_random_value_count(view))
        )
        min_elements = store.min_batch_size * store.elements_per_sample
        batch_elements = max(PREDICTION_LIMIT.get_element_count(dataset.device), min_elements)
        batch_elements *= distributed.get_world_size()
        batch_count = (len(dataset) * store.elements_per_sample + batch_elements - 1) // batch_elements
        batches = np.array_split(np.arange(len(dataset)), min(len(dataset), batch_count))
        outputs = []
        for batch_index, indices in enumerate(batches):
            for upcoming_indices in batches[batch_index : batch_index + 2]:
                store.prefetch(view, upcoming_indices)
            outputs.append(model.predict(store.get_view(view, indices, random_values[indices])))
            on_batch_end(len(indices))
        return {name: torch.cat([batch_outputs[name] for batch_outputs in outputs]) for name in outputs[0]}

    def state_dict(self) -> dict[str, Any]:
        """Return the state to checkpoint. Random streams follow from the seed and the step, and have no state."""
        ema_model = self.get_ema_model()
        return {
            "done": self.global_step,
            "method": self.method.state_dict(),
            "strategy": self.strategy.state_dict(),
            "evaluated": dict(ema_model.named_parameters()),
            "momenta": self._momenta,
            "history": self.history.state_dict(),
            "selections": {name: torch.tensor(loader.selection) for name, loader in self.loaders.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.global_step = state["done"]
        self.method.load_state_dict(state["method"])
        self.strategy.load_state_dict(state["strategy"])
        _copy_tensors(self._ema_parameters, state["evaluated"].values())
        _copy_tensors(self._momenta, state["momenta"])
        self.history.load_state_dict(state["history"], self._counters.step.device)
        for name, loader in self.loaders.items():
            loader.select_samples(state["selections"][name].numpy())

    def _create_optimizer(self, device: torch.device) -> torch.optim.SGD:
        recipe = self.recipe
        body_parameters = set(self.method.network.body.parameters())
        parameters_by_options = defaultdict(list)
        for parameter in self._parameters:
            is_decayed = parameter.ndim > 1 or recipe.decay_bias_and_norm
            rate_factor = recipe.backbone_rate if parameter in body_parameters else 1.0
            parameters_by_options[recipe.weight_decay if is_decayed else 0.0, rate_factor].append(parameter)
        groups = [
            {"params": parameters, "weight_decay": weight_decay, "rate_factor": rate_factor}
            for (weight_decay, rate_factor), parameters in parameters_by_options.items()
        ]
        return torch.optim.SGD(
            groups,
            momentum=recipe.momentum,
            nesterov=recipe.nesterov and recipe.momentum > 0,
            fused=device.type != "meta",
        )

    def _start_epoch(self, step: int, epoch: int) -> None:
        def predict_subset(subset: str, view: str) -> Mapping[str, Tensor]:
            return self.predict(self.datasets[subset], view, step)

        for name, indices in self.method.start_epoch(epoch, predict_subset).items():
            if len(indices):
                self.loaders[name].select_samples(indices.cpu().numpy())


def get_step_phase(method: Method, strategy: GradientStrategy, batch: Batch) -> Hashable:
    """Return a value that is equal for steps which run the same Python code with the same constants."""
    return method.phase(batch.step, batch.epoch), strategy.get_phase(batch.step, batch.epoch)


def _compute_gradients(method: Method, strategy: GradientStrategy, batch: Batch) -> Losses:
    method.zero_grad()
    method.logged_values.clear()  # A replayed step updates the same tensors in place.
    losses = method.losses(batch)
    strategy.backward(losses, batch)
    supervised, auxiliary = losses.supervised.detach(), losses.auxiliary.detach()
    method.log(loss=supervised + auxiliary, supervised_loss=supervised, auxiliary_loss=auxiliary)
    return Losses(supervised, auxiliary)


@torch.no_grad()
def _copy_tensors(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
