"""Submissions, and the tables that are built from them."""

from osrbench.leaderboard.board import build, compare, submit
from osrbench.leaderboard.paper_table import format_results
from osrbench.leaderboard.template import template
from osrbench.leaderboard.verification import verify
from osrbench.leaderboard.views import LeaderboardView, load, show

__all__ = ["LeaderboardView", "build", "compare", "format_results", "load", "show", "submit", "template", "verify"]
