"""MixMatch (Berthelot et al., 2019)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss
from typing_extensions import override

from osrbench.methods.base import Batch, Losses, Method, Stream, freeze_batch_norm_stats, register
from osrbench.settings import Settings, bounded


@dataclass(frozen=True)
class MixMatchSettings(Settings):
    """The settings of MixMatch.

    Attributes:
        temperature: The temperature that sharpens a guessed label.
        consistency_weight: The final weight of the unlabelled loss.
        ramp: The fraction of the run over which that weight rises from 0.
    """

    temperature: float = bounded(0.5, 0, strict=True)
    consistency_weight: float = bounded(1.0, 0)
    ramp: float = bounded(0.4, 0, 1, strict=True)


@register("mixmatch")
class MixMatch(Method):
    """Trains on mixtures of labelled images and of unlabelled ones with guessed labels (Berthelot et al., 2019)."""

    defaults: ClassVar = MixMatchSettings()
    settings: MixMatchSettings
    interleaves: ClassVar[bool] = False  # Whether every chunk's batch norm sees some labelled rows.

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {"labelled": self.stream("labelled", "weak"), "unlabelled": self.stream("unlabelled", "weak", "weak")}

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        with torch.no_grad(), freeze_batch_norm_stats(self.network):
            guesses = torch.stack([self.network(view)[1].softmax(1) for view in unlabelled.views]).mean(0)
            guesses = (guesses.log() / self.settings.temperature).softmax(1)
        classes = torch.arange(self.context.num_classes, device=guesses.device)
        inputs = torch.cat([*labelled.views, *unlabelled.views])
        targets = torch.cat([(labelled.labels[:, None] == classes).to(guesses.dtype), guesses, guesses])

        partner_weight, partners = sample_mixture(len(inputs), guesses.device)
        inputs.lerp_(inputs[partners], partner_weight.to(inputs.dtype))
        targets = targets.lerp(targets[partners], partner_weight.to(targets.dtype))
        labelled_count = len(labelled.labels)
        logits = self._compute_mixture_logits(inputs, labelled_count)

        consistency = mse_loss(logits[labelled_count:].softmax(1), targets[labelled_count:])
        progress = batch.clock.step.to(consistency.dtype) / (self.settings.ramp * self.context.total_steps)
        self.log(consistency_loss=consistency)
        return Losses(
            supervised=cross_entropy(logits[:labelled_count], targets[:labelled_count]),
            auxiliary=self.settings.consistency_weight * progress.clamp(max=1) * consistency,
        )

    def _compute_mixture_logits(self, inputs: Tensor, chunk_size: int) -> Tensor:
        """Run chunks of the labelled batch's size, of which only the first updates batch norm's running statistics."""
        if self.context.separate_passes:  # The unlabelled rows then share one pass.
            return self._run_chunks(inputs.tensor_split([chunk_size]))
        chunks = inputs.split(chunk_size)
        if not self.interleaves:
            return self._run_chunks(chunks)
        return torch.cat(interleave_chunks(self._run_chunks(interleave_chunks(chunks)).split(chunk_size)))

    def _run_chunks(self, chunks: Sequence[Tensor]) -> Tensor:
        first_logits = self.network(chunks[0])[1]
        with freeze_batch_norm_stats(self.network):
            return torch.cat([first_logits, *(self.network(chunk)[1] for chunk in chunks[1:])])


def sample_mixture(row_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Draw the smaller part of one Beta(0.5, 0.5) weight, and each row's partner, without synchronizing the device."""
    weight = torch.sin(math.pi / 2 * torch.rand((), device=device)).square()  # The arcsine distribution.
    return torch.minimum(weight, 1 - weight), torch.rand(row_count, device=device).argsort()


def interleave_chunks(chunks: Sequence[Tensor]) -> list[Tensor]:
    """Cut each of n equal chunks into n slices, and swap slice i of chunk 0 and of chunk i. It is its own inverse."""
    short_size, long_count = divmod(len(chunks[0]), len(chunks))
    sizes = [short_size] * (len(chunks) - long_count) + [short_size + 1] * long_count
    slices = [list(chunk.split(sizes)) for chunk in chunks]
    for index in range(1, len(chunks)):
        slices[0][index], slices[index][index] = slices[index][index], slices[0][index]
    return [torch.cat(chunk_slices) for chunk_slices in slices]
