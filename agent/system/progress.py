"""Showing how far a long loop has come."""

from collections.abc import Callable, Iterable
from typing import Any

from rich.console import Console
from rich.progress import track

# Wraps a loop, given its items, a description and their number.
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]


def quietly(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    return items


def progress_bar(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    return track(items, f"{description:<15}", total, console=Console(stderr=True))
