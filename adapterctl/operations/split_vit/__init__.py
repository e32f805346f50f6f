"""The `split-vit` command."""
