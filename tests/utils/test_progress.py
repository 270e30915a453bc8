import os
import pty
import subprocess
import sys

PROGRAM = """
from tqdm import tqdm
from osrbench.utils.progress import get_progress_options
tqdm(total=3, **get_progress_options("counting", "item", delay=0))
"""


def test_progress_bar_is_shown_on_terminal_without_size():
    controller, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", PROGRAM], stdout=terminal, stderr=terminal, check=True)
    os.write(terminal, b"end")
    output = os.read(controller, 4096)
    os.close(terminal)
    os.close(controller)
    assert b"counting:   0%" in output
