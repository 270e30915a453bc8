"""Devices, distributed execution and seeding."""
