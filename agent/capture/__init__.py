"""Noticing captures in the watched folder and reading them once they are whole."""
