"""Geometric gradient rectification for any PyTorch training loop."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from osrbench.errors import ConfigError, make_unknown_name_error
from osrbench.methods.ggr.subspace import BASES, GradientBasis
from osrbench.runtime import distributed

MODES = ("vlr", "osr", "csr", "pcgrad", "drop")
PROJECTION_MODES = ("vlr", "pcgrad")
SUBSPACE_MODES = ("osr", "csr")
MAX_SUBSPACE_DIM = 100

Gradients = dict[Tensor, Tensor]


class GGR:
    """Keeps an auxiliary loss's gradient from opposing the supervised one. `backward` replaces `loss.backward()`.

    Under `torch.distributed`, each gradient is first averaged over the processes, so all of them must call `backward`.

    Args:
        parameters: All parameters that the losses train.
        mode: What the auxiliary gradient loses. "vlr": its component against the supervised gradient. "osr": its
            projection on the span of recent supervised gradients. "csr": its negative coordinates in that span.
            "pcgrad": as "vlr", and the supervised gradient is projected too. "drop": everything, if the two conflict.
        subspace_dim: The number of recent gradients, for "osr" and "csr".
        scope: A module or some of `parameters`, whose gradients are rectified as one vector. The default is all. The
            other parameters get the plain sum.
        strength: The fraction of the conflicting component that "vlr" and "pcgrad" remove; the paper's alpha.
        basis: "newest-first", or "released" for the authors' QR basis.

    Attributes:
        alignment: After `backward`, shape (2, 2). Its rows are the inner product and the cosine of the two gradients in
            scope, and its columns are before and after rectification.

    Raises:
        ConfigError: If an argument is invalid.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        mode: str = "vlr",
        subspace_dim: int = 10,
        scope: nn.Module | Iterable[Tensor] | None = None,
        *,
        strength: float = 1.0,
        basis: str = "newest-first",
    ) -> None:
        if mode not in MODES:
            raise make_unknown_name_error("GGR mode", mode, MODES)
        if basis not in BASES:
            raise make_unknown_name_error("basis", basis, BASES)
        if not 0 <= subspace_dim <= MAX_SUBSPACE_DIM:
            raise ConfigError(f"subspace_dim must be in [0, {MAX_SUBSPACE_DIM}], got subspace_dim={subspace_dim}.")
        parameters = list(parameters)
        if not all(isinstance(parameter, Tensor) for parameter in parameters):
            raise ConfigError("GGR takes tensors, as from model.parameters(), not names or parameter groups.")
        self.parameters = list(dict.fromkeys(parameters))
        if isinstance(scope, nn.Module):
            scope = scope.parameters()
        self.scope = set(self.parameters if scope is None else scope)
        if not self.scope or not self.scope <= set(self.parameters):
            raise ConfigError("GGR's scope must hold at least one of its parameters, and no others.")
        self.mode = mode
        self.subspace_dim = subspace_dim
        self.strength = strength
        self.alignment = torch.zeros(2, 2)
        self._basis_class = BASES[basis]
        self._basis: GradientBasis | None = None
        self._basis_trainable_mask: list[bool] = []

    def backward(self, supervised_loss: Tensor, auxiliary_loss: Tensor | float) -> None:
        """Add the rectified gradient to each parameter's `.grad`. One that neither loss reaches is unchanged.

        Args:
            supervised_loss: A scalar tensor.
            auxiliary_loss: A scalar tensor, or a constant.

        Raises:
            ConfigError: If neither loss depends on the parameters.
        """
        trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
        supervised = _compute_gradients(supervised_loss, trainable, retain_graph=True)
        auxiliary = _compute_gradients(auxiliary_loss, trainable, retain_graph=False)
        if not supervised and not auxiliary:
            raise ConfigError("Neither loss depends on GGR's parameters; pass the losses as attached tensors.")
        if distributed.get_world_size() > 1:  # Another process's losses may reach other parameters.
            supervised = _densify_gradients(supervised, trainable)
            auxiliary = _densify_gradients(auxiliary, trainable)
            distributed.all_reduce_mean([*supervised.values(), *auxiliary.values()])

        # The vector keeps its layout from step to step, whichever parameters the losses reach.
        in_scope = [parameter for parameter in trainable if parameter in self.scope]
        if in_scope:
            original = _flatten_gradients(supervised, in_scope), _flatten_gradients(auxiliary, in_scope)
            rectified = self._rectify_vectors(*original)
            self.alignment = torch.stack([_compute_alignment(*original), _compute_alignment(*rectified)], dim=1)
            flat_gradients = torch.add(*rectified).split([parameter.numel() for parameter in in_scope])
            for parameter, flat_gradient in zip(in_scope, flat_gradients, strict=True):
                if parameter in supervised or parameter in auxiliary:
                    _accumulate_gradient(parameter, flat_gradient.view(parameter.shape))
        for gradients in (supervised, auxiliary):
            for parameter, gradient in gradients.items():
                if parameter not in self.scope:
                    _accumulate_gradient(parameter, gradient)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the basis of "osr" and "csr", for a checkpoint."""
        if self._basis is None:
            return {}
        tensors = {name: getattr(self._basis, name) for name in self._basis.state_names}
        return {"spanned": torch.tensor(self._basis_trainable_mask), **tensors}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the result of `state_dict`."""
        self._basis = None
        if not state:
            return
        self._basis = self._basis_class(torch.empty(0), self.subspace_dim)
        self._basis_trainable_mask = state["spanned"].tolist()
        for name in self._basis.state_names:
            setattr(self._basis, name, state[name].to(self.parameters[0].device, copy=True))

    def _rectify_vectors(self, supervised: Tensor, auxiliary: Tensor) -> tuple[Tensor, Tensor]:
        if self.mode == "drop":
            return supervised, auxiliary * (supervised.dot(auxiliary) >= 0)
        if self.mode in PROJECTION_MODES:
            rectified_auxiliary = remove_conflicting_component(auxiliary, supervised, self.strength)
            if self.mode == "pcgrad":
                supervised = remove_conflicting_component(supervised, auxiliary, self.strength)
            return supervised, rectified_auxiliary
        if not self.subspace_dim:
            return supervised, auxiliary
        trainable_mask = [parameter.requires_grad for parameter in self.parameters if parameter in self.scope]
        if self._basis is None or trainable_mask != self._basis_trainable_mask:  # Parameters were frozen or unfrozen.
            self._basis = self._basis_class(supervised, self.subspace_dim)
            self._basis_trainable_mask = trainable_mask
        self._basis.add_gradient(supervised)
        coordinates = self._basis.compute_coordinates(auxiliary)
        if self.mode == "csr":
            coordinates = coordinates.clamp(max=0)
        return supervised, (auxiliary - self._basis.combine_vectors(coordinates)).to(auxiliary.dtype)


def remove_conflicting_component(gradient: Tensor, reference: Tensor, strength: float = 1.0) -> Tensor:
    """Remove the component of `gradient` that opposes `reference`. A clamp avoids synchronizing the device."""
    conflict = gradient.dot(reference).clamp(max=0)
    return gradient - strength * conflict / reference.dot(reference).clamp(min=1e-12) * reference


def _compute_alignment(first: Tensor, second: Tensor) -> Tensor:
    inner_product = first.dot(second)
    norm_product = first.dot(first).sqrt() * second.dot(second).sqrt()
    return torch.stack([inner_product, inner_product / norm_product.clamp(min=1e-30)])


def _compute_gradients(loss: Tensor | float, parameters: Sequence[Tensor], *, retain_graph: bool) -> Gradients:
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        return {}
    gradients = torch.autograd.grad(loss, parameters, retain_graph=retain_graph, allow_unused=True)
    return {
        parameter: gradient for parameter, gradient in zip(parameters, gradients, strict=True) if gradient is not None
    }


def _densify_gradients(gradients: Gradients, parameters: Sequence[Tensor]) -> Gradients:
    return {
        parameter: gradients[parameter].clone() if parameter in gradients else torch.zeros_like(parameter)
        for parameter in parameters
    }


def _flatten_gradients(gradients: Gradients, parameters: Sequence[Tensor]) -> Tensor:
    """Concatenate to one vector of at least float32, with zeros for the parameters that have no gradient."""
    tensors = [
        gradients[parameter] if parameter in gradients else torch.zeros_like(parameter) for parameter in parameters
    ]
    vector = torch.cat([tensor.flatten() for tensor in tensors])
    return vector.to(torch.promote_types(vector.dtype, torch.float32))


def _accumulate_gradient(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is None:  # Optimizers expect the parameter's own dtype and memory layout.
        parameter.grad = torch.empty_like(parameter).copy_(gradient)
    else:
        parameter.grad.add_(gradient)
