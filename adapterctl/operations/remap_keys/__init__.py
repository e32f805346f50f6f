"""The `remap-keys` command."""
