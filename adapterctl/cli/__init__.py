"""Parse, call, show: the only user of typer and rich."""
