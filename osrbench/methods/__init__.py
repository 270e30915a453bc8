"""The reference methods' heads and losses, and gradient rectification for any training loop."""

from osrbench.methods.base import METHODS, Batch, Losses, Method, MethodContext, Stream, in_one_pass, register
from osrbench.methods.ggr.rectifier import GGR
from osrbench.methods.nscl import nscl_loss

__all__ = [
    "GGR",
    "METHODS",
    "Batch",
    "Losses",
    "Method",
    "MethodContext",
    "Stream",
    "in_one_pass",
    "nscl_loss",
    "register",
]
