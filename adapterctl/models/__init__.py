"""Whole models: how they are opened, and what is in them."""
