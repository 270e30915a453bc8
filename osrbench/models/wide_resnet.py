"""The wide residual network of the open-set semi-supervised papers (Zagoruyko and Komodakis, 2016)."""

from torch import Tensor, nn

from osrbench.models.network import Network

BLOCKS_PER_STAGE = 4


class PreActivationBlock(nn.Module):
    """A residual block. A shortcut that changes the channel count branches off after the first activation."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activation = _build_norm_activation(in_channels)
        self.residual = nn.Sequential(
            _build_convolution(in_channels, out_channels, 3, stride),
            _build_norm_activation(out_channels),
            _build_convolution(out_channels, out_channels, 3),
        )
        self.shortcut = (
            _build_convolution(in_channels, out_channels, 1, stride) if in_channels != out_channels else None
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map shape (N, in_channels, H, W) to (N, out_channels, H / stride, W / stride)."""
        activated = self.activation(x)
        output: Tensor = self.residual(activated) + (x if self.shortcut is None else self.shortcut(activated))
        return output


def build_wrn_28_2(num_classes: int) -> Network:
    """Build a WRN-28-2 for RGB images of 32 x 32 pixels."""
    body = nn.Sequential(_build_convolution(3, 16, 3))
    for in_channels, out_channels, stride in ((16, 32, 1), (32, 64, 2), (64, 128, 2)):
        body.append(PreActivationBlock(in_channels, out_channels, stride))
        body.extend(PreActivationBlock(out_channels, out_channels, 1) for _ in range(BLOCKS_PER_STAGE - 1))
    body.extend([_build_norm_activation(128), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    return Network(body, 128, num_classes)


def _build_convolution(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer


def _build_norm_activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels, eps=0.001, momentum=0.001), nn.LeakyReLU(0.1, inplace=True))
