"""The training loop, its data and its recipes."""

from osrbench.training.api import train
from osrbench.training.callbacks import Callback
from osrbench.training.export import load_model
from osrbench.training.tensorboard import TensorBoardCallback

__all__ = ["Callback", "TensorBoardCallback", "load_model", "train"]
