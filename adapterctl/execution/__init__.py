"""Runs any plan. Knows no command."""
