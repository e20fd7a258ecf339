"""A small, slow reader of `.bitpaths` files that follows the pages of `spec/` and shares no code with bpformat.

    dataset = read("wine.bitpaths")
    code = dataset.encode({"alcohol": 13.2, "hue": None, ...})
    dataset.neighbours(code, k=5), dataset.predict(code)

It reads and validates the entire file on opening. Temporal values are passed and returned as integer ticks.
"""

from pathlib import Path

from . import archive, mapped, shards
from .container import Container
from .dataset import Dataset, Model, read_description
from .errors import CorruptFileError, UnsupportedVersionError, check_rule
from .forest import Layer
from .schema import Schema

__all__ = ["CorruptFileError", "Dataset", "UnsupportedVersionError", "read"]

LAYOUTS = {"mapped": mapped, "archive": archive}


def read(path: str | Path) -> Dataset:
    """Read and validate a mapped file, an archive, or a directory of them."""
    path = Path(path)
    try:
        return shards.read_directory(path, read_file) if path.is_dir() else read_file(path, False)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CorruptFileError(f"a component is missing or malformed: {error!r}") from error


def read_file(path: Path, reads_staged_state: bool) -> Dataset:
    container = Container(path.read_bytes())
    if reads_staged_state and "staged" in container.manifest:
        container.manifest |= {key: container.manifest["staged"][key] for key in ("description", "segments")}
    return read_dataset(container)


def read_dataset(container: Container) -> Dataset:
    manifest = container.manifest
    check_rule(isinstance(manifest["layout"], str), "layout must be a string")
    if manifest["layout"] not in LAYOUTS:
        raise UnsupportedVersionError(f"unknown layout {manifest['layout']!r}; upgrade the reader")
    layout = LAYOUTS[manifest["layout"]]
    check_rule(container.is_growable == (layout is mapped), "a mapped file must be growable, and an archive fixed")
    description = read_description(manifest["description"])
    schema = Schema(container.read_record(manifest["schema"]))
    forest = layout.read_forest(container.read_section(manifest["forest"]))
    layers = [
        Layer(layout.read_forest(container.read_section(layer["forest"])), container.read_record(layer["extras"]))
        for layer in manifest.get("layers", [])
    ]
    model = Model(schema, layers, forest)
    blend = container.read_record(manifest["blend"]) if "blend" in manifest else None
    return Dataset(description, model, layout.read_rows(container, description, model), blend)
