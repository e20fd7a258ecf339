"""Optional and lazily loaded dependencies."""

import importlib
import sys
from types import ModuleType

from bpformat.errors import MissingExtraError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise `MissingExtraError` with its install command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{module.partition(".")[0]} is not installed. In the bpformat checkout, run: pip install ".[{extra}]"'
        ) from error


def is_instance_of(value: object, module: str, class_name: str) -> bool:
    """Apply `isinstance` without importing `module`: if it is not loaded, `value` cannot be an instance."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
