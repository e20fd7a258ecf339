"""The order of file names."""

import re
from collections.abc import Iterable

from bpformat._utils.storage import Location


def sort_naturally(paths: Iterable[Location]) -> list[Location]:
    """Sort paths by name, in the order of `compute_natural_key`."""
    return sorted(paths, key=lambda path: compute_natural_key(path.name))


def compute_natural_key(text: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares sequences of digits as numbers, so that day2 precedes day10."""
    tokens = re.split(r"([0-9]+)", text)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], text
