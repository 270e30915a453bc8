"""The entry point of a sweep's subprocess: the command line, which stops when the sweep's own process ends."""

import os
import runpy
import signal
import sys
import threading


def stop_at_end_of_input() -> None:
    """Wait until the parent's end of standard input is closed, and then stop as on SIGTERM, with a checkpoint."""
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    runpy.run_module("osrbench", run_name="__main__")
