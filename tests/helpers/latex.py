"""Compiling LaTeX fragments."""

import shutil
import subprocess
from pathlib import Path

from tests.helpers.environment import skip_outside_ci


def find_latex_problems(fragment_path, packages="booktabs"):
    """Compile a fragment on a two-column page with 6.5 inches of text, and return the errors and overfull boxes."""
    if not shutil.which("pdflatex"):
        skip_outside_ci("needs pdflatex")
    Path("main.tex").write_text(
        rf"\documentclass[twocolumn]{{article}}\usepackage{{{packages}}}\textwidth=6.5in"
        rf"\begin{{document}}Text.\par\input{{{fragment_path}}}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "main.tex"]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    return [line for line in log.splitlines() if line.startswith(("! ", "Overfull"))]
