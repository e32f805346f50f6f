"""Findings about adapters, models and runtimes, and the audit of a merge."""
