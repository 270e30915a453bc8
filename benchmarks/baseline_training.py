"""A training loop like the authors': float32, eager, Pillow in DataLoader workers, and one shared batch.

The heads and losses are osrbench's own, so that only the data pipeline and the loop are compared.
"""

import copy
import io
import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from osrbench.data import Source
from osrbench.data.array_source import ArraySource
from osrbench.methods import Batch, Losses
from osrbench.methods.base import DeviceCounters, StreamBatch
from osrbench.splits import Split
from osrbench.training.data.images import IMAGENET_MEAN, IMAGENET_STD
from osrbench.training.plan import TrainingPlan


def _apply_affine(image: Image.Image, matrix_index: int, max_magnitude: float) -> Image.Image:
    matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
    matrix[matrix_index] = random.uniform(-max_magnitude, max_magnitude)
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def _apply_enhancer(enhancer: type, image: Image.Image) -> Image.Image:
    return enhancer(image).enhance(random.uniform(0.05, 0.95))


_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness)
_OPERATIONS = [
    lambda image: image,
    ImageOps.autocontrast,
    ImageOps.equalize,
    *(partial(_apply_enhancer, enhancer) for enhancer in _ENHANCERS),
    lambda image: ImageOps.posterize(image, random.randrange(4, 8)),
    lambda image: ImageOps.solarize(image, random.uniform(0, 256)),
    lambda image: image.rotate(random.uniform(-30, 30)),
    *(partial(_apply_affine, matrix_index=index, max_magnitude=0.3) for index in (1, 3)),
    *(partial(_apply_affine, matrix_index=index, max_magnitude=9.6) for index in (2, 5)),
]


def _apply_random_operation(image: Image.Image) -> Image.Image:
    return random.choice(_OPERATIONS)(image)


def _apply_cutout(image: Image.Image) -> Image.Image:
    x, y, length = random.uniform(0, 32), random.uniform(0, 32), random.uniform(0, 16)
    ImageDraw.Draw(image).rectangle((x, y, x + length, y + length), (125, 123, 114))
    return image


def _compose(*steps: Callable) -> transforms.Compose:
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])


_FLIP = transforms.RandomHorizontalFlip()
_WEAK = transforms.RandomCrop(32, 4, padding_mode="reflect"), _FLIP
_JITTER = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), transforms.RandomGrayscale(0.2)
BASELINE_VIEWS = {
    "ossl": {"weak": _compose(*_WEAK), "strong": _compose(*_WEAK, *[_apply_random_operation] * 3, _apply_cutout)},
    "ncd": dict.fromkeys(("first", "second"), _compose(transforms.RandomResizedCrop(32, (0.2, 1)), _FLIP, *_JITTER)),
    "osr": {
        "weak": _compose(_apply_random_operation, transforms.Resize((224, 224)), transforms.RandomCrop(224, 4), _FLIP)
    },
}


class _MultiViewDataset(Dataset):
    def __init__(self, source: Source, samples: pd.DataFrame, views: list[Callable]) -> None:
        self.source = source
        self.sample_ids = samples["id"].tolist()
        self.labels = samples["class_id"].factorize(sort=True)[0].tolist()
        self.views = views

    def __len__(self) -> int:
        return len(self.sample_ids)

    def __getitem__(self, index: int) -> tuple:
        sample_id = self.sample_ids[index]
        if isinstance(self.source, ArraySource):
            image = self.source.decode_image(sample_id)
        else:
            image = Image.open(io.BytesIO(self.source.get_image_file(sample_id).read_bytes())).convert("RGB")
        return [view(image) for view in self.views], index, self.labels[index]


def iter_baseline_steps(
    plan: TrainingPlan, source: Source, split: Split, device: torch.device, worker_count: int
) -> Iterator[float]:
    """Train, and yield each step's loss, which the authors' loops read for their logs."""
    method = plan.build_method(split, 0).to(device)
    recipe = plan.resolve_recipe(split)
    ema_model = copy.deepcopy(method)
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, 0.01, 0.9, weight_decay=recipe.weight_decay, nesterov=recipe.nesterov)
    loaders = {}
    for name, stream in method.streams().items():
        views = [BASELINE_VIEWS[split.task][view] for view in stream.views]
        dataset = _MultiViewDataset(source, split.subset(stream.subset), views)
        sampler = RandomSampler(dataset, num_samples=10**8)
        loader = DataLoader(
            dataset, stream.size, sampler=sampler, num_workers=worker_count, pin_memory=device.type == "cuda"
        )
        loaders[name] = iter(loader)

    counters = DeviceCounters(*torch.ones(2, dtype=torch.int64, device=device))
    for step in itertools.count():
        streams = {}
        for name, loader in loaders.items():
            views, indices, labels = next(loader)
            streams[name] = StreamBatch(tuple(view.to(device) for view in views), indices.to(device), labels.to(device))
        losses = method.losses(Batch(streams, step, 1, counters))
        optimizer.zero_grad()
        if plan.method.base:
            _set_rectified_gradients(losses, parameters, set(method.network.parameters()))
        else:
            sum(losses).backward()
        optimizer.step()
        if decay := recipe.get_ema_decay():
            for averaged, parameter in zip(ema_model.parameters(), method.parameters(), strict=True):
                averaged.data.mul_(decay).add_(parameter.data, alpha=1 - decay)
        yield sum(losses).item()


def _set_rectified_gradients(losses: Losses, parameters: list[Tensor], scope: set[Tensor]) -> None:
    gradients = [torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True) for loss in losses]
    supervised_vector, auxiliary_vector = (
        torch.cat(
            [gradient.flatten() for parameter, gradient in zip(parameters, values, strict=True) if parameter in scope]
        )
        for values in gradients
    )
    inner_product = supervised_vector @ auxiliary_vector
    conflict = (inner_product / (supervised_vector @ supervised_vector)).item() if inner_product < 0 else 0
    for parameter, supervised, auxiliary in zip(parameters, *gradients, strict=True):
        parameter.grad = auxiliary + supervised * (1 - conflict if parameter in scope else 1)
