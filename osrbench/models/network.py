"""A backbone with a linear classifier, and layer constructors for methods' heads."""

from torch import Tensor, nn
from torch.nn.functional import normalize


class Network(nn.Module):
    """A backbone followed by a linear classifier.

    Args:
        body: Maps a batch of inputs to features of shape (N, num_features).
        num_features: The feature dimension.
        num_classes: The number of logits.
        is_pretrained: Whether the body's features are meaningful before any training.
    """

    def __init__(self, body: nn.Module, num_features: int, num_classes: int, *, is_pretrained: bool = False) -> None:
        super().__init__()
        self.is_pretrained = is_pretrained
        self.body = body
        self.num_features = num_features
        self.classifier = build_xavier_linear(num_features, num_classes)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features, shape (N, num_features), and the logits, shape (N, num_classes)."""
        features = self.body(images)
        return features, self.classifier(features)


class L2Normalize(nn.Module):
    """Scales each row to unit norm."""

    def forward(self, features: Tensor) -> Tensor:
        """Map shape (N, dim) to the same shape."""
        return normalize(features)


def build_mlp(in_features: int, out_features: int) -> nn.Sequential:
    """Build an MLP with one hidden layer of `in_features` units."""
    return nn.Sequential(nn.Linear(in_features, in_features), nn.ReLU(), nn.Linear(in_features, out_features))


def build_xavier_linear(in_features: int, out_features: int, *, bias: bool = True) -> nn.Linear:
    """Build a linear layer with Xavier-normal weights and a zero bias."""
    layer = nn.Linear(in_features, out_features, bias)
    nn.init.xavier_normal_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
