"""The plan of a merge, which `merge` writes and `check --merged` compares a model with."""
