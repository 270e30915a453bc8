"""Escaping text for pdfLaTeX, and fitting a table to the line's width. Neither needs a package."""

import unicodedata
from collections.abc import Sequence

_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these two would be read as arguments of the preceding line break.
    "[": "{[}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
    "\N{DAGGER}": r"\dag{}",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    **{letter: f"\\{name}{{}}" for letter, name in zip("ßæÆøØłŁ", ("ss", "ae", "AE", "o", "O", "l", "L"), strict=True)},
}
_ACCENT_COMMANDS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
# LaTeX has no command for the Greek letters that look like Latin ones.
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_GREEK_COMMANDS = {
    unicodedata.lookup(
        f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name}".upper().replace("MBD", "MD")
    ): name
    for name in _GREEK_NAMES.split()
}


def escape_latex(text: str) -> str:
    """Escape `text` for one line. A character that the standard fonts lack is written as its code point."""
    return "".join(map(_escape_character, unicodedata.normalize("NFKC", " ".join(text.split()))))


def format_fitted_tabular(alignments: str, header: str, blocks: Sequence[Sequence[str]]) -> str:
    """Format escaped rows for booktabs, with a rule above each block. With graphicx, a wide table is scaled down."""
    lines = [r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}", rf"\sbox0{{\begin{{tabular}}{{{alignments}}}"]
    lines += [r"\toprule", rf"{header} \\"]
    for rows in blocks:
        lines += [r"\midrule", *(rf"{row} \\" for row in rows)]
    lines += [
        r"\bottomrule",
        r"\end{tabular}}",
        r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        r"\noindent\usebox0\par\endgroup",
    ]
    return "\n".join(lines) + "\n"


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character in _GREEK_COMMANDS:
        return f"$\\{_GREEK_COMMANDS[character]}$"
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isprintable() and all(accent in _ACCENT_COMMANDS for accent in accents):
        for accent in accents:
            letter = f"\\{_ACCENT_COMMANDS[accent]}{{{letter}}}"
        return letter
    return f"{{[}}U+{ord(character):04X}]"
