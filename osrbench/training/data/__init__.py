"""Datasets and batch loading for the trainer."""
