"""Running many reference runs from one file, and submitting them."""

from osrbench.sweep.runner import SweepResult, sweep

__all__ = ["SweepResult", "sweep"]
