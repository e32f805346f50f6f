"""Print a completion script for a shell."""

import sys
from dataclasses import dataclass
from typing import Annotated

from adapterctl.cli.completions import script
from adapterctl.cli.screen import Screen
from adapterctl.commands.options import Flag, Options
from adapterctl.commands.report import Report

COMMON_FLAGS = ()
EXAMPLES = (
    "bash > ~/.local/share/bash-completion/completions/adapterctl",
    "zsh > ~/.zfunc/_adapterctl",
    "fish > ~/.config/fish/completions/adapterctl.fish",
)


@dataclass(frozen=True)
class CompletionsOptions(Options):
    shell: Annotated[str, Flag("The shell to write it for.", choices=("bash", "zsh", "fish"))]


@dataclass(kw_only=True)
class CompletionsReport(Report):
    script: str
    """The text of the completion script."""


def run(shell: str) -> CompletionsReport:
    return CompletionsReport(script=script(shell))


def show(report: CompletionsReport, screen: Screen) -> None:
    sys.stdout.write(report.script)
