"""The `combine` command."""
