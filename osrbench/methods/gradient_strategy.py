"""How the trainer turns a step's two losses into gradients."""

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from osrbench.methods.base import Batch, Columns, Losses, Method
from osrbench.runtime import distributed
from osrbench.settings import Settings


class GradientStrategy:
    """Backpropagates the sum of the losses. A subclass combines their gradients in another way.

    A subclass that is registered as a method has a `base` setting, which names the method that it is applied to.

    Args:
        settings: An instance of the type of `defaults`.
        method: The method, on its training device.

    Attributes:
        task: The name of the task that its base methods train on.
        other_tasks: The names of any further tasks.
        defaults: Its default settings.
    """

    task: ClassVar[str]
    other_tasks: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[Settings] = Settings()

    def __init__(self, settings: Any, method: Method) -> None:
        self.settings = settings
        self.method = method

    def backward(self, losses: Losses, batch: Batch) -> None:
        """Set the `.grad` of the method's parameters to the gradient for the global batch."""
        (losses.supervised + losses.auxiliary).backward()
        if distributed.get_world_size() > 1:
            gradients = [parameter.grad for parameter in self.method.parameters() if parameter.grad is not None]
            distributed.all_reduce_mean(gradients)

    def get_phase(self, step: int, epoch: int) -> Hashable:
        """Return everything that `backward` derives from the step and the epoch, like `Method.phase`."""
        return ()

    def get_log(self) -> Columns:
        """Return a table to store with the run."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state to checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the result of `state_dict`."""
