"""The `load-prefix` command."""
