"""The arithmetic, tile by tile."""
