"""One file per kind of update: its tensors, its shape rules and its formula for a tile."""
