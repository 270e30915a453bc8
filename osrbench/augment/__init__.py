"""Batched image augmentation on any device."""
