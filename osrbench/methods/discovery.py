"""What the class-discovery methods share: a projector, and k-means and a linear probe on the final features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import normalize
from typing_extensions import override

from osrbench.errors import DataFormatError
from osrbench.methods.base import Columns, Method, MethodContext
from osrbench.methods.frozen import add_probe_logits
from osrbench.models.network import L2Normalize
from osrbench.settings import Settings, bounded
from osrbench.tasks import GCD, NCD
from osrbench.utils.arrays import Array

CONTRASTIVE_VIEWS = ("first", "second")
K_MEANS_RESTARTS = 5


@dataclass(frozen=True)
class ProjectorSettings(Settings):
    """The settings of the contrastive projector.

    Attributes:
        hidden_width: The hidden layer's dimension.
        projection_width: The output dimension.
        mu: The maximum squared norm of a projection.
    """

    hidden_width: int = bounded(2048, 1)
    projection_width: int = bounded(1000, 1)
    mu: float = bounded(1.0, 0, strict=True)


class ClusteringMethod(Method):
    """Base class of the methods whose `predict` returns features, from which clusters and classes are derived."""

    task: ClassVar = NCD.name
    other_tasks: ClassVar[tuple[str, ...]] = (GCD.name,)
    fits_on_outputs: ClassVar = True

    def __init__(self, settings: Settings, context: MethodContext) -> None:
        super().__init__(settings, context)
        if context.subset_sizes["unlabelled"] < context.num_novel_classes:
            raise DataFormatError(
                f"{context.num_novel_classes} novel classes need at least as many unlabelled images; add some."
            )
        self.network.classifier.requires_grad_(False)  # A probe replaces it after training.

    @override
    def predict(self, images: Tensor) -> dict[str, Tensor]:
        return {"features": normalize(self.network.body(images))}

    @override
    def get_feature_norm(self) -> nn.Module:
        return L2Normalize()

    @override
    def postprocess_outputs(
        self, outputs: Mapping[str, Columns], labels: Array
    ) -> tuple[Mapping[str, Columns], Columns]:
        """Add the clusters, and the logits of a probe that is fitted on the labelled features."""
        features = {subset: columns["features"] for subset, columns in outputs.items()}
        clusters = self.assign_clusters(features, labels)
        probed_outputs, head = add_probe_logits(self, outputs, labels)
        return {subset: {**columns, **clusters[subset]} for subset, columns in probed_outputs.items()}, head

    def assign_clusters(self, features: Mapping[str, Array], labels: Array) -> dict[str, Columns]:
        """Fit k-means on the unlabelled features, with the true number of their classes.

        Where those are all novel, `novel_cluster` is the nearest centroid, and `cluster`, for a sample that may be
        known, is the nearest among the centroids and the known classes' means.

        Args:
            features: The features by subset. Nothing may be fitted on the val or the test subset.
            labels: The labelled subset's logit columns.

        Returns:
            The cluster columns by subset.
        """
        from sklearn.cluster import KMeans
        from sklearn.metrics import pairwise_distances_argmin

        context = self.context
        cluster_count = context.num_novel_classes + (context.num_classes if context.unlabelled_has_known else 0)
        k_means = KMeans(
            min(cluster_count, len(features["unlabelled"])), n_init=K_MEANS_RESTARTS, random_state=context.seed
        )
        k_means.fit(features["unlabelled"])
        if context.unlabelled_has_known:
            return {subset: {"cluster": k_means.predict(values)} for subset, values in features.items()}

        class_means = [features["labelled"][labels == label].mean(0) for label in np.unique(labels)]
        centroids = np.vstack([*class_means, k_means.cluster_centers_])
        columns: dict[str, Columns] = {}
        for subset, values in features.items():
            novel_clusters = len(class_means) + k_means.predict(values)
            clusters = novel_clusters if subset == "unlabelled" else pairwise_distances_argmin(values, centroids)
            columns[subset] = {"cluster": clusters, "novel_cluster": novel_clusters}
        return columns


class ContrastiveNCDMethod(ClusteringMethod):
    """Base class of the methods that train a projector with a contrastive loss."""

    defaults: ClassVar = ProjectorSettings()

    def __init__(self, settings: ProjectorSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self.projector = nn.Sequential(
            nn.Linear(context.network.num_features, settings.hidden_width),
            nn.BatchNorm1d(settings.hidden_width),
            nn.ReLU(inplace=True),
            nn.Linear(settings.hidden_width, settings.projection_width),
            nn.BatchNorm1d(settings.projection_width),
        )

    def project_images(self, images: Tensor) -> tuple[Tensor]:
        """Return the projections, shape (N, projection_width), as the tuple that `in_one_pass` expects."""
        return (self.projector(self.network.body(images)),)


def clip_norm(projections: Tensor, max_squared_norm: float) -> Tensor:
    """Scale down the rows whose squared norm exceeds `max_squared_norm`."""
    squared_norms = projections.square().sum(1, keepdim=True)
    return projections * (max_squared_norm / squared_norms.clamp(min=max_squared_norm)).sqrt()
