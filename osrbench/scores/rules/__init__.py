"""The built-in scoring rules."""
