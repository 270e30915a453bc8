"""A finished run as an HTML page, figures and tables."""

from osrbench.report.html import report

__all__ = ["report"]
