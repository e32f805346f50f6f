"""The kinds of update: how files store them, their shape rules and their formulas for a tile."""
