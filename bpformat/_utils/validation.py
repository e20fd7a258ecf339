"""Validation and normalization of parameters."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any, TypeGuard

from bpformat.errors import InputError


def to_list(values: object) -> list[Any]:
    """Convert None, a scalar or an iterable to a list. A string is a scalar."""
    if values is None:
        return []
    return [values] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)


def validate_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Return the parameter `name` as an int, or raise `InputError` if it is not an integer in the inclusive range."""
    upper_bound = math.inf if maximum is None else maximum
    if isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= upper_bound:
        return int(value)
    expected = f">= {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise InputError(f"{name} must be an integer {expected}, got {value!r}.")


def validate_choice[Choice](name: str, value: Choice, choices: Collection[Choice]) -> Choice:
    """Return the parameter `name`, or raise `InputError` if it is not one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def is_integer_in_range(value: object, minimum: int = 0, maximum: int = 1 << 62) -> TypeGuard[int]:
    """Return whether a value from a stored record is an int (not a bool) in the inclusive range."""
    return type(value) is int and minimum <= value <= maximum
