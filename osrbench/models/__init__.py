"""The networks that methods train."""

from osrbench.models.network import Network

__all__ = ["Network"]
