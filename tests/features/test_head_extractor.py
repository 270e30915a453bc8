import pytest
import timm
import torch
from torch import nn

from osrbench.features.head_extractor import HeadExtractor
from osrbench.features.optimization import fold_batch_norms

IMAGES = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))


class TwoHeads(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.head, self.auxiliary = nn.Linear(3, 5), nn.Linear(3, 5)
        self.pack = pack

    def forward(self, images):
        features = images.mean((2, 3))
        return self.pack(self.head(features), self.auxiliary(features))


def test_logits_entry_of_dictionary_is_read():
    network = TwoHeads(lambda logits, auxiliary: {"logits": logits, "auxiliary": auxiliary})
    outputs = HeadExtractor(network, IMAGES, 5, probe=False)(IMAGES)
    torch.testing.assert_close(outputs["logits"], network(IMAGES)["logits"])


def test_ambiguous_tuple_raises():
    with pytest.raises(ValueError, match="not clear which holds its logits"):
        HeadExtractor(TwoHeads(lambda *outputs: outputs), IMAGES, 5, probe=False)


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "levit_128s", "dla46_c", "dpn48b"])
def test_timm_head_gives_pre_logits(name):
    network = timm.create_model(name, num_classes=5).eval()
    outputs = HeadExtractor(network, IMAGES, 5, probe=False)(IMAGES)
    torch.testing.assert_close(outputs["logits"], network(IMAGES))
    assert outputs["features"].shape == (2, network.head_hidden_size)


class SharedConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4)

    def forward(self, images):
        maps = self.convolution(images)
        return self.norm(maps) + maps


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "shared"])
def test_fold_batch_norms_keeps_output(name):
    torch.manual_seed(0)
    network = SharedConvolution() if name == "shared" else timm.create_model(name)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
    network(IMAGES + 1)  # Moves the running statistics.
    expected = network.eval()(IMAGES)
    fold_batch_norms(network, IMAGES[:1], network)
    torch.testing.assert_close(network(IMAGES), expected, rtol=1e-3, atol=1e-4)
    assert any(isinstance(module, nn.BatchNorm2d) for module in network.modules()) == (name == "shared")
