"""Geometric gradient rectification (Chen et al., 2026)."""

from osrbench.methods.ggr.rectifier import GGR
from osrbench.methods.ggr.strategy import GGRStrategy

__all__ = ["GGR", "GGRStrategy"]
