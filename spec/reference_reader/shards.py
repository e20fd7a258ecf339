"""shards.md: a directory of mapped files and archives as one dataset."""

import copy
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .container import MAGIC, Container
from .dataset import Dataset
from .errors import UnsupportedVersionError, check_rule
from .values import NUMERIC_TYPES, Field, Value, get_type_range, is_unique

RUN_FILE_NAME = re.compile(r"part-[0-9]+-([0-9a-f]{16})\.[a-z0-9.]+")
INTEGER_TYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", "")]
LIST_DEFAULTS: dict[str, Any] = {"runs": [], "shards": [], "id_offsets": [], "next_id": 0, "erased": []}


def read_directory(directory: Path, read_file: Callable[[Path, bool], Dataset]) -> Dataset:
    shard_list = read_shard_list(directory / "shards.list")
    staged = shard_list.get("staged", {})
    names = list_shards(directory, shard_list)
    shards = {name: read_file(directory / staged.get(name, name), name in staged) for name in names}
    check_rule(shards, "a directory must have a shard")
    dataset = merge_descriptions(list(shards.values()), shard_list["erased"])
    description, next_id = dataset.description, 0
    id_offsets = dict(zip(shard_list["shards"], shard_list["id_offsets"], strict=False))
    for name, shard in shards.items():
        id_offset = id_offsets.get(name, max(next_id, shard_list["next_id"]))
        next_id = max(next_id, id_offset + shard.description.next_id)
        for row in shard.rows:
            labels = list(map(promote_value, description.targets, row.labels, strict=True))
            kept = list(map(promote_value, description.kept, row.kept, strict=True))
            dataset.rows.append(
                row._replace(id=row.id if description.id else row.id + id_offset, labels=labels, kept=kept)
            )
    check_rule(is_unique([row.id for row in dataset.rows]), "an id must not be in two shards")
    description.rows, description.next_id = len(dataset.rows), max(next_id, shard_list["next_id"])
    for target in range(len(description.targets) if len(shards) > 1 else 0):
        first_forms: dict[Value, Value] = {}
        for row in dataset.rows:
            if isinstance(label := row.labels[target], str):
                key = label.lower() if label.lower() in ("true", "false") else unicodedata.normalize("NFC", label)
                row.labels[target] = first_forms.setdefault(key, label)
    return dataset


def read_shard_list(path: Path) -> dict[str, Any]:
    if not path.exists():
        return LIST_DEFAULTS
    container = Container(path.read_bytes())
    manifest = container.manifest
    if manifest["layout"] not in ("shards", "numbered shards"):
        raise UnsupportedVersionError(f"unknown layout {manifest['layout']!r}; upgrade the reader")
    check_rule(manifest["shards"] is not None, "the directory is only partly written")
    if manifest["layout"] == "shards":
        check_rule(all(map(RUN_FILE_NAME.fullmatch, manifest["shards"])), "shards must have run file names")
        return LIST_DEFAULTS | {"runs": manifest["runs"], "shards": manifest["shards"]}
    staged = manifest.get("staged", {})
    names = [*manifest["shards"], *staged, *staged.values()]
    check_rule(all(Path(name).name == name and name[0] != "." for name in names), "invalid shard name")
    check_rule(len(manifest["id_offsets"]) == len(manifest["shards"]), "each shard must have an id offset")
    return manifest


def list_shards(directory: Path, shard_list: dict[str, Any]) -> list[str]:
    existing = [name for name in shard_list["shards"] if (directory / name).exists()]
    missing = set(shard_list["shards"]) - set(existing)
    check_rule(not any(map(RUN_FILE_NAME.fullmatch, missing)), "a listed shard is missing")
    added = []
    for path in directory.iterdir():
        match = RUN_FILE_NAME.fullmatch(path.name)
        if path.is_dir() or path.name[0] == "." or path.name in ("shards.list", *existing):
            continue
        if match and match[1] in shard_list["runs"]:
            continue
        if path.suffix in (".bitpaths", ".h5") or path.read_bytes().startswith((MAGIC, b"\x89HDF")):
            check_rule(not match, "an added file must not have a run file name")
            added.append(path.name)
    return existing + sorted(added, key=get_natural_key)


def get_natural_key(name: str) -> tuple[list[str | int], str]:
    return [int(token) if index % 2 else token for index, token in enumerate(re.split("([0-9]+)", name))], name


def merge_descriptions(shards: list[Dataset], erased: list[list[int]]) -> Dataset:
    """Return the first shard with no rows, and with the common type of each field."""

    def describe_model(shard: Dataset) -> str:
        kinds = [
            (
                kind.type,
                kind.bin_edges,
                [value for index, value in enumerate(kind.categories or ()) if [feature, index] not in erased],
            )
            for feature, kind in enumerate(shard.schema.kinds)
        ]
        return repr([shard.description.task, shard.schema.names, kinds, [forest.nodes for forest in shard.forests]])

    check_rule(len(set(map(describe_model, shards))) == 1, "shards must have the same task, schema and forests")
    dataset = copy.copy(shards[0])
    dataset.rows, dataset.description = [], copy.copy(dataset.description)
    if dataset.blend:
        dataset.blend.dataset = dataset
    descriptions = [shard.description for shard in shards]
    for role, allows_floats in ("targets", dataset.description.task == "regression"), ("kept", True):
        columns = zip(*(getattr(description, role) for description in descriptions), strict=True)
        setattr(dataset.description, role, [merge_fields(list(fields), allows_floats) for fields in columns])
    if any(description.id for description in descriptions):
        dataset.description.id = merge_fields([description.id for description in descriptions], False)
    return dataset


def merge_fields(fields: list[Field], allows_floats: bool) -> Field:
    check_rule(len({(field.name, field.unit, field.zone) for field in fields}) == 1, "fields must agree")
    common_types = types = list({field.type for field in fields})
    if len(types) > 1 and set(types) <= set(INTEGER_TYPES):
        limits = [get_type_range(name)[end] for name in types for end in (0, -1)]
        common_types = [name for name in INTEGER_TYPES if all(limit in get_type_range(name) for limit in limits)]
    elif len(types) > 1:
        common_types = ["float64"] if allows_floats and set(types) <= set(NUMERIC_TYPES) else []
    check_rule(common_types, f"the types {types} have no common type")
    return fields[0]._replace(type=common_types[0])


def promote_value(field: Field, value: Value) -> Value:
    if field.type != "float64" or not isinstance(value, int):
        return value
    check_rule(abs(value) <= 2**53, "a promoted integer must be exact as a float64")
    return float(value)
