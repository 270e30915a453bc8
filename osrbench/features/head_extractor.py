"""Finding the features, the logits and the linear head in any network."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from osrbench.errors import ConfigError, format_cause, format_list
from osrbench.utils.arrays import Array

TRANSFORMERS_FEATURE_KEYS = ("pooler_output", "image_embeds")
FEATURE_KEYS = (*TRANSFORMERS_FEATURE_KEYS, "features")


class _LayerCall(NamedTuple):
    layer: nn.Linear
    input: Tensor
    output: Tensor


class HeadExtractor:
    """Calls a network for its `features` and, if it has a head for the known classes, its `logits`.

    The head is the linear layer whose result the network returns, and the features are its input. A timm model with
    another kind of head gives its features itself.

    Args:
        network: The model, in evaluation mode.
        example: A batch of inputs with which to trace it.
        num_classes: The number of logits that its head should have.
        probe: Whether its head will be replaced by a linear probe.
        is_headless: Whether its output is known to be features.
        is_head_optional: Whether a head of another size is replaced by a probe, instead of being an error.

    Attributes:
        has_logits: Whether calls return `logits`.

    Raises:
        ConfigError: If the network's output is ambiguous, or its head does not fit.
    """

    @torch.no_grad()
    def __init__(
        self,
        network: nn.Module,
        example: Tensor,
        num_classes: int,
        *,
        probe: bool,
        is_headless: bool = False,
        is_head_optional: bool = False,
    ) -> None:
        self._network = network
        self._head: nn.Linear | None = None
        self._is_output_scaled = False
        linear_layers = [] if is_headless else [module for module in network.modules() if isinstance(module, nn.Linear)]
        output, calls = self._trace(example, linear_layers)
        self._output_key = _find_output_key(output, num_classes)
        vectors = self._get_vectors(output)
        is_headless = is_headless or self._output_key in FEATURE_KEYS

        head_call = None
        if not is_headless:
            head_call = next((call for call in reversed(calls) if _is_derived_from(vectors, call.output)), None)
        self._has_pre_logits = head_call is None and not is_headless and self._is_timm_classifier(example, vectors)
        has_head = head_call is not None or self._has_pre_logits
        fits_classes = vectors.shape[1] == num_classes
        if has_head and not fits_classes and not probe and not is_head_optional:
            raise ConfigError(
                f"The model ends in {vectors.shape[1]:,} logits for {num_classes:,} known classes; give `probe` to "
                "replace that layer, `rank` for a coarse model, or each logit's class as `logit_classes`."
            )
        self.has_logits = fits_classes and not probe and not is_headless
        if head_call:
            self._head = head_call.layer
            self._is_output_scaled = not _is_logits_or_softmax(vectors, head_call.output)

    def get_head_parameters(self) -> dict[str, Array]:
        """Return the head's `weight` and `bias`, if they map the features to the returned logits."""
        if self._head is None or self._is_output_scaled or not self.has_logits:
            return {}
        return {name: values.float().cpu().numpy() for name, values in self._head.named_parameters(recurse=False)}

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """Return `features`, `logits` or both, each with one row for each image."""
        return self.run_with_gradients(images)

    def run_with_gradients(self, images: Tensor) -> dict[str, Tensor]:
        """Like a call, but in the caller's gradient mode."""
        if self._has_pre_logits:
            features, logits = self._run_timm_head(images)
        else:
            output, calls = self._trace(images, [self._head] if self._head else [])
            if self._head is None:
                return {"logits" if self.has_logits else "features": self._get_vectors(output)}
            features = calls[-1].input
            logits = self._get_vectors(output) if self._is_output_scaled else calls[-1].output
        return {"features": features, "logits": logits} if self.has_logits else {"features": features}

    def _get_vectors(self, output: Any) -> Tensor:
        vectors = output if self._output_key is None else output[self._output_key]
        if not _is_batch_of_vectors(vectors):
            raise ConfigError("The model must return one vector of logits or of pooled features for each image.")
        return cast(Tensor, vectors).flatten(1)

    def _is_timm_classifier(self, example: Tensor, vectors: Tensor) -> bool:
        if not hasattr(self._network, "forward_head") or not getattr(self._network, "num_classes", 0):
            return False
        logits = self._run_timm_head(example)[1]
        return logits.shape == vectors.shape and torch.allclose(logits, vectors, atol=1e-5)

    def _run_timm_head(self, images: Tensor) -> tuple[Tensor, Tensor]:
        network: Any = self._network
        feature_maps = network.forward_features(images)
        return network.forward_head(feature_maps, pre_logits=True).flatten(1), network.forward_head(feature_maps)

    def _trace(self, images: Tensor, layers: list[nn.Linear]) -> tuple[Any, list[_LayerCall]]:
        calls = []

        def record_call(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if output.ndim == 2:
                calls.append(_LayerCall(layer, inputs[0], output.clone()))  # An in-place operation may follow.

        hooks = [layer.register_forward_hook(record_call) for layer in layers]
        try:
            output = self._network(images)
        except RuntimeError as error:
            raise ConfigError(
                f"The model failed on images of shape {tuple(images.shape)} ({format_cause(error)})."
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
        return getattr(output, "logits", output), calls


def _is_batch_of_vectors(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim >= 2 and value.shape[2:].numel() == 1


def _find_output_key(output: Any, num_classes: int) -> str | int | None:
    """Return the entry of a dictionary or a tuple that holds the logits or the features, or None for a tensor."""
    if not isinstance(output, Mapping | tuple | list):
        return None
    entries = dict(output.items() if isinstance(output, Mapping) else enumerate(output))
    vector_keys = [key for key, value in entries.items() if _is_batch_of_vectors(value)]
    logit_keys = [key for key in vector_keys if entries[key].shape[1] == num_classes]
    feature_key = next((key for key in FEATURE_KEYS if key in vector_keys), None)
    if "logits" in vector_keys:
        return "logits"
    if feature_key in TRANSFORMERS_FEATURE_KEYS or (feature_key and not logit_keys):
        return feature_key
    candidate_keys = logit_keys or vector_keys
    if len(candidate_keys) == 1:
        return cast(str | int, candidate_keys[0])
    raise ConfigError(
        f"The model returns several outputs ({format_list(entries)}), and it is not clear which holds its logits; "
        'return only those, or a dictionary with the key "logits".'
    )


def _is_logits_or_softmax(output: Tensor, logits: Tensor) -> bool:
    candidates = (logits, logits.softmax(1), logits.log_softmax(1))
    return any(torch.allclose(output, candidate, atol=1e-5) for candidate in candidates)


def _is_derived_from(output: Tensor, logits: Tensor) -> bool:
    """Return whether `output` is `logits`, possibly after a softmax or a temperature."""
    if output.shape != logits.shape:
        return False
    scale = output.norm() / logits.norm()
    return _is_logits_or_softmax(output, logits) or torch.allclose(output, logits * scale, rtol=1e-3, atol=1e-5)
