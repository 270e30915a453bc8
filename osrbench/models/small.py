"""Small networks for the `cpu` budget."""

from torch import nn

from osrbench.models.network import Network

CNN_FEATURE_DIM = 128
MLP_FEATURE_DIM = 256


def build_small_cnn(num_classes: int) -> Network:
    """Build three strided convolutions and a hidden layer, for grayscale images of 16 x 16 pixels."""
    body = nn.Sequential()
    for in_channels, out_channels in ((1, 16), (16, 32), (32, 64)):
        body.append(nn.Conv2d(in_channels, out_channels, kernel_size=4, stride=2, padding=1, bias=False))
        body.extend([nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
    body.extend([nn.Flatten(), nn.Linear(64 * 2 * 2, CNN_FEATURE_DIM, bias=False)])
    body.extend([nn.BatchNorm1d(CNN_FEATURE_DIM), nn.ReLU(inplace=True)])
    return Network(body, CNN_FEATURE_DIM, num_classes)


def build_small_mlp(in_features: int, num_classes: int) -> Network:
    """Build one hidden layer on standardized input features."""
    body = nn.Sequential(
        nn.BatchNorm1d(in_features, affine=False),
        nn.Linear(in_features, MLP_FEATURE_DIM, bias=False),
        nn.BatchNorm1d(MLP_FEATURE_DIM),
        nn.ReLU(),
    )
    return Network(body, MLP_FEATURE_DIM, num_classes)
