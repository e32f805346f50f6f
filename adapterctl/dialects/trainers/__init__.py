"""Layouts that are one trainer's own. They are read, and not written."""
