"""ODIN's perturbation of a batch of images."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy

from osrbench.errors import ConfigError, format_cause
from osrbench.features.loaded_model import Transform
from osrbench.scores.rules.gradients import ODIN


def measure_pixel_scale(transform: Transform, example: Image.Image) -> Tensor:
    """Return how much each channel of the model's input changes from black to white, shape (channels, 1, 1)."""
    black, white = (transform(Image.new(example.mode, example.size, color)).float() for color in ("black", "white"))
    return (white - black).abs().amax(dim=(-2, -1), keepdim=True)


def perturb_images(
    compute_logits: Callable[[Tensor], Tensor], images: Tensor, pixel_scale: Tensor, rule: ODIN
) -> Tensor:
    """Move each pixel by `rule.epsilon` in the direction that raises the predicted class's probability.

    Raises:
        ConfigError: If the model has no gradient with respect to its input.
    """
    try:
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            logits = compute_logits(images).double() / rule.temperature
            # The factor keeps the gradient far from underflow, and does not change its sign.
            loss = rule.temperature * cross_entropy(logits, logits.argmax(1), reduction="sum")
            (gradient,) = torch.autograd.grad(loss, images)
    except RuntimeError as error:
        raise ConfigError(f"odin needs the model's gradient ({format_cause(error)}); remove the rule.") from error
    return images.detach() - rule.epsilon * pixel_scale.to(images) * gradient.sign()
