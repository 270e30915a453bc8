"""Which classes are known, and which samples are in which subset."""

from osrbench.splits.api import make_split
from osrbench.splits.audit import audit
from osrbench.splits.datasets import dataset_dict, torch_dataset
from osrbench.splits.plot import plot_hops
from osrbench.splits.protocol import Protocol
from osrbench.splits.protocols import PROTOCOLS, get_protocol
from osrbench.splits.split import Split
from osrbench.splits.taxonomy import Taxonomy

__all__ = [
    "PROTOCOLS",
    "Protocol",
    "Split",
    "Taxonomy",
    "audit",
    "dataset_dict",
    "get_protocol",
    "make_split",
    "plot_hops",
    "torch_dataset",
]
