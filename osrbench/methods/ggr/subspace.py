"""Orthonormal bases of recent supervised gradients, for GGR's subspace modes."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import override

MIN_RESIDUAL_NORM = 1e-6  # A unit gradient adds a direction only if this much of it lies outside the span.


class GradientBasis(ABC):
    """A basis of up to `dim` recent gradients, each shaped like `example`.

    Attributes:
        state_names: The tensor attributes that are checkpointed.
    """

    state_names: ClassVar[tuple[str, ...]]

    @abstractmethod
    def __init__(self, example: Tensor, dim: int) -> None: ...

    @abstractmethod
    def add_gradient(self, gradient: Tensor) -> None:
        """Add a gradient, dropping the oldest one if the basis is full."""

    @abstractmethod
    def compute_coordinates(self, vector: Tensor) -> Tensor:
        """Project `vector` onto each basis vector."""

    @abstractmethod
    def combine_vectors(self, coordinates: Tensor) -> Tensor:
        """Sum the basis vectors, weighted by `coordinates`."""


class GramSchmidtBasis(GradientBasis):
    """Gram-Schmidt from the newest gradient to the oldest, so that the first basis vector is the current gradient.

    The basis vectors are `mixture @ history`, and are never materialized: they follow from the gradients' Gram matrix.
    It is float64, because float32 cannot detect that two gradients are parallel. No step synchronizes the device.
    """

    state_names: ClassVar = ("history", "gram", "arrivals", "mixture")

    def __init__(self, example: Tensor, dim: int) -> None:
        self.history = example.new_zeros((dim, len(example)), dtype=torch.float64)  # A ring buffer of unit gradients.
        self.gram = self.history.new_zeros((dim, dim))
        self.arrivals = self.history.new_zeros(dim)  # The order in which the slots were written.
        self.mixture = self.gram.clone()

    @override
    def add_gradient(self, gradient: Tensor) -> None:
        gradient = gradient.double()
        norm = gradient.norm()
        slot = self.arrivals.argmin()[None]
        # A zero gradient rewrites the oldest slot with its own content, and so changes nothing.
        unit_gradient = torch.where(norm > 0, gradient / norm, self.history.index_select(0, slot)[0])
        self.history.index_copy_(0, slot, unit_gradient[None])
        self.arrivals.index_copy_(0, slot, torch.where(norm > 0, self.arrivals.max() + 1, self.arrivals.min())[None])
        products = self.history @ unit_gradient
        self.gram.index_copy_(0, slot, products[None]).index_copy_(1, slot, products[:, None])

        newest_first = self.arrivals.argsort(descending=True, stable=True)
        selectors = torch.eye(len(self.gram), dtype=torch.float64, device=gradient.device)[newest_first]
        self.mixture = torch.zeros_like(self.gram)
        for index, coefficients in enumerate(selectors):
            for _ in range(2):  # The second pass removes the first one's rounding error.
                coefficients = coefficients - (self.mixture @ (self.gram @ coefficients)) @ self.mixture
            squared_norm = coefficients @ self.gram @ coefficients
            rounding_error = 1e-14 * coefficients.dot(coefficients)
            is_independent = squared_norm > rounding_error.clamp(min=MIN_RESIDUAL_NORM**2)
            self.mixture[index] = torch.where(is_independent, coefficients * squared_norm.rsqrt(), 0)

    @override
    def compute_coordinates(self, vector: Tensor) -> Tensor:
        return self.mixture @ (self.history @ vector.double())

    @override
    def combine_vectors(self, coordinates: Tensor) -> Tensor:
        return coordinates @ self.mixture @ self.history


class ReferenceQRBasis(GradientBasis):
    """The released code's basis: oldest first, with signs set by QR. It does not guarantee a non-opposing gradient."""

    state_names: ClassVar = ("columns",)

    def __init__(self, example: Tensor, dim: int) -> None:
        self.dim = dim
        self.columns = example.new_zeros((len(example), 0))

    @override
    def add_gradient(self, gradient: Tensor) -> None:
        unit_gradient = gradient / gradient.norm().clamp(min=1e-12)
        if not self.columns.shape[1]:
            self.columns = unit_gradient[:, None]
            return
        residual = unit_gradient - self.combine_vectors(self.compute_coordinates(unit_gradient))
        columns = torch.column_stack([self.columns, residual / residual.norm().clamp(min=1e-12)])
        self.columns = torch.linalg.qr(columns[:, -self.dim :]).Q

    @override
    def compute_coordinates(self, vector: Tensor) -> Tensor:
        return vector @ self.columns

    @override
    def combine_vectors(self, coordinates: Tensor) -> Tensor:
        return self.columns @ coordinates


BASES: dict[str, type[GradientBasis]] = {"newest-first": GramSchmidtBasis, "released": ReferenceQRBasis}
