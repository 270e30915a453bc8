"""Install osrbench and any named extras, without PyTorch and its CUDA libraries, which the leaderboards do not need.

Usage: python tools/install_without_torch.py [EXTRA...]
"""

import subprocess
import sys
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
EXCLUDED_PREFIXES = ("torch", "timm", "datasets")


def main(extras: list[str]) -> None:
    """Install the other dependencies, and then the package alone."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = [name for name in project["dependencies"] if not name.startswith(EXCLUDED_PREFIXES)]
    for extra in extras:
        requirements += project["optional-dependencies"][extra]
    for arguments in (requirements, ["--no-deps", REPOSITORY]):
        subprocess.run([sys.executable, "-m", "pip", "install", *arguments], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
