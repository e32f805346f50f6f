"""The `resize` command."""
