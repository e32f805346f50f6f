from __future__ import annotations

import sys
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument

from adapterctl.cli.render.screen import Screen
from adapterctl.operations.report import Report

EXAMPLES = (
    "bash > ~/.local/share/bash-completion/completions/adapterctl",
    "zsh > ~/.zfunc/_adapterctl",
    "fish > ~/.config/fish/completions/adapterctl.fish",
)


class Shell(StrEnum):
    bash = "bash"
    zsh = "zsh"
    fish = "fish"


@dataclass(kw_only=True)
class CompletionsReport(Report):
    script: str


def command(
    shell: Annotated[Shell, Argument(help="The shell to write it for.", case_sensitive=False)],
) -> Any:
    """Print a completion script for a shell."""
    from adapterctl.cli.completions import script

    return CompletionsReport(script=script(str(shell)))


def show(report: CompletionsReport, screen: Screen) -> None:
    sys.stdout.write(report.script)
