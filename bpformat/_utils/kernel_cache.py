"""The on-disk cache of compiled kernels.

numba's cache tracks only the file that defines a kernel. Callees and constants from other files are compiled in too,
so after an upgrade it would run stale machine code. Here the key covers every source file that a kernel can reach.
numba also ignores a read-only directory, such as that of a container image.
"""

import functools
import hashlib
import os
import pickle
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from types import FunctionType

import numba
import numpy as np
from numba.core import caching
from numba.core.base import BaseContext
from numba.core.codegen import Codegen
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from bpformat._utils.version import __version__

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT = re.compile(r"from (bpformat[\w.]*) import (\([^)]*|.*)")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

save_errors: list[str] = []
"""The reason for each compiled kernel that no directory accepted."""


class KernelCache(caching.NullCache):
    """A numba function cache in which a missing, stale, corrupt or unwritable entry costs only compile time.

    Each signature has one checksummed file. There is no index, so concurrent processes cannot mismatch entries.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        assert isinstance(function, FunctionType)
        self._function = function
        self._prefix = f"{function.__module__}.{function.__qualname__}".replace("<locals>.", "")
        self._source_hash = _hash_sources(function.__code__.co_filename)

    def load_overload(self, signature: object, context: BaseContext) -> CompileResult | None:
        name = self._get_entry_name(signature, context.codegen())
        for directory in self._list_directories():
            try:
                entry = (directory / name).read_bytes()
            except OSError:
                continue
            checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:
                # numba would call `context.refresh`, which imports SciPy and much else that only the compiler needs.
                rtsys.initialize(context)
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        if result.library.has_dynamic_globals:  # The code embeds an address in this process.
            return None
        *fields, environments = result._reduce()
        # A callee's environment only holds its Python constants, and unpickling it imports the callee's module.
        payload = dumps((*fields, [environment for environment in environments if environment.consts]))
        name = self._get_entry_name(signature, result.codegen)
        for directory in self._list_directories():
            try:
                return self._write_entry(directory / name, hashlib.sha256(payload).digest() + payload)
            except OSError as error:
                reason = str(error)
        return save_errors.append(reason)

    def _write_entry(self, path: Path, entry: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in path.parent.glob(f"{self._prefix}-*"):
            if self._source_hash not in other.name:
                other.unlink(missing_ok=True)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex[:16]}.tmp")
        try:
            temporary_path.write_bytes(entry)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def _list_directories(self) -> list[Path]:
        """Return `NUMBA_CACHE_DIR` if it is set, and otherwise `__pycache__` and the user's cache directory."""
        locators = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        return [
            Path(locator(self._function, self._function.__code__.co_filename).get_cache_path())
            for locator in ([caching.UserProvidedCacheLocator] if numba.config.CACHE_DIR else locators)
        ]

    def _get_entry_name(self, signature: object, codegen: Codegen) -> str:
        closure = [cell.cell_contents for cell in self._function.__closure__ or ()]
        environment = numba.__version__, np.__version__, numba.config.PYVERSION, numba.config.BOUNDSCHECK
        key = signature, dumps(closure), codegen.magic_tuple(), environment
        return f"{self._prefix}-{self._source_hash}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"


@functools.cache
def _hash_sources(path: str) -> str:
    """Hash the package version, a module, and every bpformat module that it imports directly or transitively."""
    paths, digest = [path], hashlib.sha256(__version__.encode())
    for module_path in paths:
        source_hash, imported_paths = _scan_module(module_path)
        digest.update(source_hash)
        paths += [imported for imported in imported_paths if imported not in paths]
    return digest.hexdigest()[:16]


@functools.cache
def _scan_module(path: str) -> tuple[bytes, list[str]]:
    """Return the hash of a module's source and the paths of the bpformat modules that it imports."""
    source, modules = Path(path).read_bytes(), []
    for module, names in _IMPORT.findall(source.decode()):
        modules += [module, *(f"{module}.{name}" for name in re.findall(r"\w+", names))]
    path_by_module = _list_modules()
    imported_paths = [path_by_module[module] for module in dict.fromkeys(modules) if module in path_by_module]
    return hashlib.sha256(source).digest(), imported_paths


@functools.cache
def _list_modules() -> dict[str, str]:
    """Return the source path of each bpformat module, by module name."""
    path_by_module = {}
    for directory, subdirectories, names in _PACKAGE_DIRECTORY.walk():
        subdirectories[:] = set(subdirectories) - {"__pycache__"}
        package = ".".join(directory.relative_to(_PACKAGE_DIRECTORY.parent).parts)
        for name in names:
            if name.endswith(".py"):
                path_by_module[f"{package}.{name[:-3]}".removesuffix(".__init__")] = f"{directory}{os.sep}{name}"
    return path_by_module
