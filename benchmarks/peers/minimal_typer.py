"""The least that a typer program which prints a table costs."""

import typer
from rich.console import Console
from rich.table import Table


def main(name: str = "value"):
    table = Table("key", name)
    table.add_row("one", "1")
    Console().print(table)


typer.run(main)
