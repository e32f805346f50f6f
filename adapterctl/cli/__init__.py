"""The command line, which parses, calls and shows. It is the only user of typer and rich."""
