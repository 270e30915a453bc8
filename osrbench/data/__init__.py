"""Datasets, and the tables that describe them."""

from osrbench.data.source import SOURCES, DatasetIndex, Source

__all__ = ["SOURCES", "DatasetIndex", "Source"]
