"""The `osrbench eval` command that produces a reference run."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class EvalCommand:
    """The options of `osrbench eval --method` that determine a run's results."""

    method: str
    protocol: str
    budget: str
    seeds: Sequence[int]
    base: str | None = None
    rank: str | None = None
    backbone: str | None = None
    image_size: int | None = None
    members: int = 1
    rules: str | None = None
    threshold: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)

    def to_arguments(self) -> list[str]:
        """Return the arguments that follow the program's name."""
        options = {
            "--method": self.method,
            "--base": self.base,
            "--protocol": self.protocol,
            "--budget": self.budget,
            "--backbone": self.backbone,
            "--image-size": str(self.image_size or ""),
            "--seeds": ",".join(map(str, self.seeds)),
            "--rank": self.rank,
            "--rules": self.rules,
            "--members": str(self.members) if self.members != 1 else None,
            "--threshold": self.threshold,
        }
        arguments = ["eval"]
        for flag, value in options.items():
            if value:
                arguments += [flag, value]
        for key, setting in self.settings.items():
            arguments += ["--set", f"{key}={setting}"]
        return arguments

    def to_shell(self) -> str:
        """Return the command, quoted for a POSIX shell."""
        return shlex.join(["osrbench", *self.to_arguments()])
