"""Running the command line and shell scripts."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from click.testing import CliRunner

from osrbench.cli import main


def invoke_cli(*arguments, **options):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False, **options)


def run_cli(*arguments):
    """Run a command that must succeed, and return its result."""
    result = invoke_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result


def run_cli_expecting_error(*arguments):
    """Run a command that must fail with a single line on standard error, and return that line."""
    result = invoke_cli(*arguments)
    assert result.exit_code != 0
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


def run_shell(script):
    """Run a Bash script with this environment's programs on its path, and return its standard output."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.check_output(["bash", "-euc", script], text=True, env=os.environ | {"PATH": path})


def extract_code_blocks(markdown_path, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", markdown_path.read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in blocks]
