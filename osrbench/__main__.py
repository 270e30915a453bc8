"""The entry point of `python -m osrbench`."""

from osrbench.cli import main

if __name__ == "__main__":
    main(prog_name="osrbench")
