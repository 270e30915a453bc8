import copy

import pytest
import timm
import torch

from osrbench.models.last_block import LastBlock, TokenEncoder, check_supports_last_block
from osrbench.models.pretrained import create_skeleton


@pytest.mark.parametrize(
    "name",
    [
        "vit_small_patch14_dinov2",
        "vit_small_patch14_reg4_dinov2",
        "vit_small_patch16_224.dino",
        "deit3_small_patch16_224",
        "vit_base_patch32_clip_224",
    ],
)
def test_last_block_values_and_gradients_equal_timm(name):
    torch.manual_seed(0)
    transformer = timm.create_model(name, num_classes=0, depth=2, img_size=96).double().eval()
    check_supports_last_block(transformer, name)
    for parameter in transformer.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # Layer scales start near 0, and biases at 0.
    images = torch.randn(3, 3, 96, 96, dtype=torch.float64)
    last_block = LastBlock(copy.deepcopy(transformer))
    features, expected = last_block(TokenEncoder(transformer)(images).detach().clone()), transformer(images)
    torch.testing.assert_close(features, expected, rtol=0, atol=1e-10)

    direction = torch.randn_like(expected)
    for values in (features, expected):
        (values * direction).sum().backward()
    expected_gradients = {key: parameter.grad for key, parameter in transformer.blocks[-1].named_parameters()}
    gradients = {key: parameter.grad for key, parameter in last_block.block.named_parameters()}
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("resnet18", "not a plain vision transformer"),
        ("eva02_tiny_patch14_224", "rotary positions"),
        ("vit_medium_patch16_gap_240", "pools its tokens"),
    ],
)
def test_unsupported_backbone_raises_with_remedy(name, reason):
    with pytest.raises(ValueError, match=f"{reason}.*`budget=finetune`"):
        check_supports_last_block(create_skeleton(name), name)


def test_norm_on_keys_raises():
    with pytest.raises(ValueError, match="norm on its keys"):
        check_supports_last_block(timm.create_model("test_vit", qk_norm=True), "test_vit")
