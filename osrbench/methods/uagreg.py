"""Unknown-aware graph regularization, UAGreg (Kong et al., 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from typing_extensions import override

from osrbench.methods.base import Batch, Losses, Method, MethodContext, PredictSubsetFn, Stream, register
from osrbench.methods.graph import compute_graph_loss
from osrbench.methods.state import start_period
from osrbench.metrics.otsu import compute_otsu_threshold
from osrbench.models.network import build_xavier_linear
from osrbench.settings import Settings, bounded
from osrbench.utils.arrays import Array

SCORE_TEMPERATURE = 0.9
EPSILON = 1e-8
MAX_EMBEDDING_DIM = 128


@dataclass(frozen=True)
class UAGregSettings(Settings):
    """The settings of UAGreg.

    Attributes:
        memory: The momentum with which the two thresholds follow the mixture's means at each epoch.
        outlier_weight: The weight of the loss that spreads the outliers over the classes.
        graph_weight: The weight of the contrastive graph loss.
        select_every: The number of epochs between fits of the mixture.
    """

    memory: float = bounded(0.9, 0, 1)
    outlier_weight: float = bounded(1.0, 0)
    graph_weight: float = bounded(1.0, 0)
    select_every: int = bounded(1, 1)


class UAGregOutputs(NamedTuple):
    """The heads' outputs, of shapes (N, K), (N, K) and (N, embedding_dim)."""

    logits: Tensor
    detector_logits: Tensor
    embeddings: Tensor


@register("uagreg")
class UAGreg(Method):
    """A second classifier detects outliers, and a graph keeps them apart from inliers (Kong et al., 2024)."""

    defaults: ClassVar = UAGregSettings()
    settings: UAGregSettings
    own_score = "uagreg"
    # Both hold the value for outliers, followed by that for inliers.
    thresholds: Tensor
    mixture_means: Tensor
    fit_count: Tensor

    def __init__(self, settings: UAGregSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        num_features = context.network.num_features
        self.detector = build_xavier_linear(num_features, context.num_classes)
        self.projector = nn.Sequential(
            nn.Linear(num_features, num_features),
            nn.LeakyReLU(0.1),
            nn.Linear(num_features, min(MAX_EMBEDDING_DIM, num_features // 2)),
        )
        self.register_buffer("thresholds", torch.ones(2))
        self.register_buffer("mixture_means", torch.ones(2))
        self.register_buffer("fit_count", torch.zeros((), dtype=torch.int64))

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {
            "labelled": self.stream("labelled", "weak", "weak"),
            "unlabelled": self.stream("unlabelled", "weak", "strong", "strong"),
        }

    @override
    def start_epoch(self, epoch: int, predict_subset: PredictSubsetFn) -> Mapping[str, Tensor]:
        if start_period(self.fit_count, epoch, self.settings.select_every, self.settings.select_every):
            scores = predict_subset("unlabelled", "weak")["training_score"].double().cpu().numpy()
            self.mixture_means.copy_(torch.from_numpy(fit_mixture_means(scores, self.context.seed)))
        self.thresholds.lerp_(self.mixture_means, 1 - self.settings.memory)
        return {}

    def forward_heads(self, images: Tensor) -> UAGregOutputs:
        """Run the backbone and every head."""
        features, logits = self.network(images)
        return UAGregOutputs(logits, self.detector(features), normalize(self.projector(features)))

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        results = self.passes(self.forward_heads, torch.cat(labelled.views), *unlabelled.views)
        labelled_outputs, weak, strong, second_strong = (UAGregOutputs(*result) for result in results)
        labels = labelled.labels.repeat(2)
        supervised = cross_entropy(labelled_outputs.logits, labels) + cross_entropy(
            labelled_outputs.detector_logits, labels
        )

        scores = _compute_training_score(weak.detector_logits.detach())
        is_outlier, is_inlier = scores < self.thresholds[0], scores >= self.thresholds[1]
        outlier_mean = (weak.detector_logits.softmax(1) * is_outlier[:, None]).sum(0) / is_outlier.sum().clamp(min=1)
        targets = weak.logits.detach().softmax(1)
        terms = {
            "outlier": (outlier_mean * (outlier_mean + EPSILON).log()).sum(),
            "pseudo_label": (cross_entropy(strong.logits, targets.argmax(1), reduction="none") * is_inlier).mean(),
            "graph": compute_graph_loss(strong.embeddings, second_strong.embeddings, targets, is_outlier),
        }
        self.log_losses(terms)
        self.log(mask_rate=is_inlier, outlier_rate=is_outlier)
        weighted_terms = self.settings.outlier_weight * terms["outlier"] + self.settings.graph_weight * terms["graph"]
        return Losses(supervised, terms["pseudo_label"] + weighted_terms)

    @override
    def predict(self, images: Tensor) -> dict[str, Tensor]:
        outputs = super().predict(images)
        detector_logits = self.detector(outputs["features"])
        outputs["score:uagreg"] = self.compute_score(detector_logits)
        outputs["training_score"] = _compute_training_score(detector_logits)
        return outputs

    @staticmethod
    def compute_score(detector_logits: Tensor) -> Tensor:
        """Compute the second classifier's largest probability."""
        return detector_logits.double().softmax(1).amax(1)


def fit_mixture_means(scores: Array, seed: int) -> Array:
    """Return the ascending means of a mixture of two Gaussians, both initialized at Otsu's threshold."""
    from sklearn.mixture import GaussianMixture

    if scores.min() == scores.max():
        return np.full(2, scores[0])
    mixture = GaussianMixture(2, means_init=np.full((2, 1), compute_otsu_threshold(scores)), random_state=seed)
    return np.sort(mixture.fit(scores[:, None]).means_[:, 0])


def _compute_training_score(detector_logits: Tensor) -> Tensor:
    return (detector_logits / SCORE_TEMPERATURE).softmax(1).amax(1)
