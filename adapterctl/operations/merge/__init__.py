"""The `merge` command."""
