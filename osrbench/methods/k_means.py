"""The untrained baseline of class discovery."""

from osrbench.methods.base import register
from osrbench.methods.discovery import ClusteringMethod
from osrbench.methods.frozen import FrozenMethod


@register("k-means")
class KMeansBaseline(FrozenMethod, ClusteringMethod):
    """No training: k-means and the probe on a pretrained backbone's features, or on pixels."""
