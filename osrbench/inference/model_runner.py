"""Running a user's model for a split: its outputs for any images, with its own head or a linear probe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import linear

from osrbench.data.image_reader import ImageReader
from osrbench.errors import ConfigError
from osrbench.evaluation import Outputs
from osrbench.evaluation.ground_truth import get_ground_truth
from osrbench.features.extraction import compute_model_key, extract_outputs, load_and_transform
from osrbench.features.head_extractor import HeadExtractor
from osrbench.features.loaded_model import LoadedModel
from osrbench.features.optimization import autocast_bfloat16, fold_batch_norms, should_use_bfloat16
from osrbench.inference.odin import measure_pixel_scale, perturb_images
from osrbench.models.linear_probe import fit_linear_probe
from osrbench.scores.rules.gradients import ODIN
from osrbench.scores.rules.logits import MaxSoftmax
from osrbench.splits import Split
from osrbench.splits.label_space import LabelSpace
from osrbench.utils.arrays import Array, ArrayLike
from osrbench.utils.hashing import hash_json, hash_parts


class ModelRunner:
    """Computes a model's outputs through the cache.

    Args:
        model: The model, which is moved to `device`.
        split: The split whose classes it predicts.
        reader: The source of the split's images.
        label_space: What its logits stand for.
        device: Where it runs.
        probe: Whether to replace its head with a linear probe.
        logit_classes: The class of each of its logits, if they are not the label space's columns.
        precision: "auto", "float32" or "bfloat16". With "auto", the user's own module keeps its precision.

    Attributes:
        input_shape: The shape of one preprocessed image.
        uses_probe: Whether its logits come from a linear probe.
        uses_bfloat16: Whether it runs in mixed precision.
        cache_key: The hash of its weights, code and preprocessing.
    """

    def __init__(
        self,
        model: LoadedModel,
        split: Split,
        reader: ImageReader,
        label_space: LabelSpace,
        device: torch.device,
        *,
        probe: bool,
        logit_classes: ArrayLike | None = None,
        precision: str = "auto",
    ) -> None:
        self._model = model
        self._split = split
        self._reader = reader
        self._label_space = label_space
        self._device = device
        self._logit_classes = None if logit_classes is None else list(logit_classes)
        if logit_classes is None and model.class_names and not probe:
            names_known_classes = (label_space.match_labels(model.class_names).columns >= 0).sum() >= len(
                label_space.column_labels
            )
            if names_known_classes or not model.is_head_optional:
                self._logit_classes = list(model.class_names)
        self.uses_bfloat16 = should_use_bfloat16(precision, device) and (model.is_third_party or precision != "auto")

        network = model.network.to(device)
        float_parameters = (parameter for parameter in network.parameters() if parameter.is_floating_point())
        self._dtype = next((parameter.dtype for parameter in float_parameters), torch.float32)
        assert split.samples is not None
        example_id = split.samples["id"].iloc[-1]
        example = load_and_transform(reader, self._transform, example_id, model.decode_size)
        self.input_shape = tuple(example.shape)
        example_batch = self._to_device(torch.stack([example, example.flip(-1)]))
        self._extractor = HeadExtractor(
            network,
            example_batch,
            len(self._logit_classes or label_space.column_labels),
            probe=probe,
            is_headless=model.is_headless,
            is_head_optional=model.is_head_optional,
        )
        self.uses_probe = not self._extractor.has_logits
        if logit_classes is not None and self.uses_probe:
            raise ConfigError("The model returns features, for which a probe is fitted; remove `logit_classes`.")
        self._head_parameters = self._extractor.get_head_parameters()
        if model.is_third_party:
            fold_batch_norms(network, example_batch, lambda images: next(iter(self._extractor(images).values())))
            network.to(memory_format=torch.channels_last)
        example_image = reader.decode_image(example_id, model.decode_size)
        self._pixel_scale = partial(measure_pixel_scale, self._transform, example_image)
        self.cache_key = compute_model_key(network, self._forward, self._transform, example_image, model.decode_size)

    def compute_arrays(self, reader: ImageReader, sample_ids: Sequence[str]) -> dict[str, Array]:
        """Compute `features`, `logits` or both for any images."""
        load_image = partial(load_and_transform, reader, self._transform, min_size=self._model.decode_size)
        return extract_outputs(reader, sample_ids, load_image, self._forward, self.cache_key, self._device)

    def compute_split_outputs(self, subsets: Sequence[str], *, needs_logits: bool = True) -> Outputs:
        """Compute the outputs for subsets of the split, which must include "labelled" if a probe is fitted."""
        tables = [get_ground_truth(self._split, subset).samples.assign(subset=subset) for subset in subsets]
        samples = pd.concat(tables, ignore_index=True)
        arrays = self.compute_arrays(self._reader, samples["id"].tolist())
        columns = {"id": samples["id"], "subset": samples["subset"], **arrays}
        if not self.uses_probe:
            metadata = {**self._head_parameters, "classes": self._logit_classes}
            return Outputs.from_columns(columns | metadata, self._model.name)
        if not needs_logits:
            return Outputs.from_columns(columns, self._model.name)
        is_labelled = (samples["subset"] == "labelled").to_numpy()
        labels = self._label_space.get_columns(samples["class_id"].to_numpy()[is_labelled])
        fit_probe = partial(fit_linear_probe, num_classes=len(self._label_space.column_labels), device=self._device)
        head = fit_probe(arrays["features"][is_labelled], labels)
        outputs = Outputs.from_columns(columns | head._asdict(), self._model.name)
        return replace(outputs, is_in_split_order=True, fit_probe=None if self._model.is_trained else fit_probe)

    def add_odin_scores(self, outputs: Outputs, rules: Mapping[str, ODIN]) -> Outputs:
        """Return the result of `compute_split_outputs` with each rule's scores, which are computed in float32."""
        if self._logit_classes is not None and len(self._logit_classes) != len(self._label_space.column_labels):
            raise ConfigError("odin needs a model with logits for the known classes only; remove it, or give `probe`.")
        probe = None
        if self.uses_probe and outputs.head:
            probe = [torch.tensor(values, dtype=torch.float32, device=self._device) for values in outputs.head]
        pixel_scale = self._pixel_scale()

        def compute_logits(images: Tensor) -> Tensor:
            results = self._extractor.run_with_gradients(images)
            return linear(results["features"].float(), *probe) if probe else results["logits"]

        def score_images(rule: ODIN, images: Tensor) -> Mapping[str, Tensor]:
            perturbed = perturb_images(compute_logits, self._to_device(images), pixel_scale, rule)
            with torch.no_grad():
                return {"logits": compute_logits(perturbed)}

        sample_ids = outputs.rows["id"].tolist()
        load_image = partial(load_and_transform, self._reader, self._transform, min_size=self._model.decode_size)
        probe_bytes = [values.tobytes() for values in outputs.head] if probe and outputs.head else []
        scores = {}
        for name, rule in rules.items():
            key = hash_parts([self.cache_key.encode(), hash_json(["odin", rule.to_dict()]).encode(), *probe_bytes])
            arrays = extract_outputs(
                self._reader, sample_ids, load_image, partial(score_images, rule), key, self._device
            )
            scores[name] = MaxSoftmax(temperature=rule.temperature).score(logits=arrays["logits"])
        return replace(outputs, scores=scores, has_model_scores=True)

    def _transform(self, image: Image.Image) -> Tensor:
        is_converted = self._model.is_third_party and image.mode != "RGB"
        return self._model.transform(image.convert("RGB") if is_converted else image)

    def _to_device(self, images: Tensor) -> Tensor:
        images = images.to(self._device, self._dtype if images.is_floating_point() else images.dtype)
        return images.contiguous(memory_format=torch.channels_last) if self._model.is_third_party else images

    def _forward(self, images: Tensor) -> Mapping[str, Tensor]:
        with autocast_bfloat16(self._device, enabled=self.uses_bfloat16):
            outputs = self._extractor(self._to_device(images))
        if self.uses_bfloat16 and self._head_parameters:
            del outputs["logits"]  # They would be full of ties. The evaluator computes them from the head.
        return outputs
