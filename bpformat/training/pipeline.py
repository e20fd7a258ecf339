"""The write pipeline: profile a table, train or import a model, and encode every row."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real

import numpy as np
import pyarrow as pa

from bpformat._utils.progress import track_progress
from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata, StoredClassWeight
from bpformat.core.model import Model
from bpformat.errors import InputError
from bpformat.tables.arrays import from_numpy
from bpformat.tables.field import to_record_values
from bpformat.tables.inference.profile import TableProfile, profile_table
from bpformat.tables.inference.roles import ColumnRoles, FeatureChunk, list_column_names
from bpformat.tables.inference.targets import split_target
from bpformat.tables.io.resolve import resolve_table
from bpformat.tables.table import Table
from bpformat.training.config import TrainingConfig
from bpformat.training.sampling import TrainingSample
from bpformat.training.statistics import summarize_columns
from bpformat.typing import ClassWeight, Record, StrPath, TableLike


@contextlib.contextmanager
def fit_and_encode(
    table: TableLike, config: TrainingConfig, *, spool_directory: StrPath | None = None, threads: int | None = None
) -> Iterator[tuple[DatasetMetadata, Iterator[Batch]]]:
    """Yield the metadata of a table and its encoded batches, which must be consumed inside the block."""
    with open_profile(table, config, spool_directory, threads) as (profile, fitted_model):
        metadata = fit_metadata(profile, config, fitted_model, threads)
        model = metadata.model
        chunks = profile.iter_chunks(model.schema, model.used_features)
        yield metadata, encode_chunks(model, chunks, 0, profile.row_count, threads)


@contextlib.contextmanager
def open_profile(
    table: TableLike, config: TrainingConfig, spool_directory: StrPath | None, threads: int | None
) -> Iterator[tuple[TableProfile, Model | None]]:
    """Yield the profile of a table, and the model if `config.forest` is a fitted one."""
    table = resolve_table(table)
    _validate_user_metadata(config.metadata)
    model, table = (None, table) if config.trains_forest else _resolve_fitted_model(config, table)
    with profile_table(
        table,
        target=config.target,
        task=config.task,
        id=config.id,
        keep=list_column_names(config.keep, table),
        drop=list_column_names(config.drop, table),
        lossless=config.lossless,
        keeps_missing_labels=config.keeps_missing_labels,
        schema=model.schema if model else None,
        sample_rows=config.sample_row_count,
        seed=config.seed,
        spool_directory=spool_directory,
        threads=threads,
    ) as profile:
        if model is not None and profile.schema is not model.schema:
            model = replace(model, schema=profile.schema)  # A model fitted on an array adopts the table's names.
        yield profile, model


def fit_metadata(
    profile: TableProfile, config: TrainingConfig, model: Model | None, threads: int | None
) -> DatasetMetadata:
    """Tune if requested, train a model unless `model` is one, and return the dataset's metadata."""
    class_weight = convert_class_weight(config.class_weight, profile)
    tuning_report: Record = {}
    training_sample = blend = None
    if model is None or config.needs_validation:
        if model is None:
            sample = training_sample = TrainingSample.from_profile(profile, class_weight)
        else:
            sample = TrainingSample.draw_for_model(profile, class_weight, model, config)
        _require_known_classes(class_weight, sample)
        if config.needs_validation:
            from bpformat.training.tuning.search import select_model

            config, forest, blend, tuning_report = select_model(sample, config, model, threads)
        else:
            forest = sample.train_forest(config, threads)
        model = model or Model(sample.schema, forest, config.forest_kind).prune_schema()
    return DatasetMetadata(
        model,
        profile.task,
        tuple(profile.targets),
        profile.id,
        tuple(profile.kept),
        next_id=0 if profile.id else profile.row_count,
        **config.vote_options._asdict(),
        class_weight=class_weight,
        source_bytes=profile.source_bytes,
        metadata=_validate_user_metadata(config.metadata),
        tuning=tuning_report,
        blend=blend,
        columns=summarize_columns(profile, model, training_sample, threads),
        lossless=len(profile.roles.exact_features),
        missing_labels=profile.has_missing_labels,
    )


def encode_chunks(
    model: Model, chunks: Iterable[FeatureChunk], first_id: int, row_count: int | None, threads: int | None
) -> Iterator[Batch]:
    """Encode feature chunks. Rows without ids are numbered from `first_id`. `row_count` is for the progress bar."""
    with track_progress("Encoding", row_count) as advance:
        for feature_matrix, labels, ids, kept in chunks:
            ids = from_numpy(np.arange(first_id, first_id + len(feature_matrix))) if ids is None else ids
            incomplete_features = np.flatnonzero(np.isnan(feature_matrix.min(axis=0, initial=0))).tolist()
            yield Batch(model.encode_matrix(feature_matrix, threads), ids, labels, kept, incomplete_features)
            first_id += len(feature_matrix)
            advance(len(feature_matrix))


def convert_class_weight(class_weight: ClassWeight | None, profile: TableProfile) -> StoredClassWeight:
    """Validate `class_weight` and convert it to its stored form."""
    if class_weight is None:
        return None
    if profile.task != "classification" or len(profile.targets) != 1:
        raise InputError("class_weight needs a classification task with one target; omit it.")
    if isinstance(class_weight, str) and class_weight == "balanced":
        return class_weight
    if not isinstance(class_weight, Mapping) or not all(
        isinstance(weight, Real) and 0 < float(weight) < math.inf for weight in class_weight.values()
    ):
        raise InputError(f'class_weight must be "balanced" or a dict of weights > 0, got {class_weight!r}.')
    classes = to_record_values(profile.targets[0].cast_column(pa.array(list(class_weight))))
    return sorted([value, float(weight)] for value, weight in zip(classes, class_weight.values(), strict=True))


def _resolve_fitted_model(config: TrainingConfig, table: Table) -> tuple[Model, Table]:
    fitted = getattr(config.forest, "model_", config.forest)  # bpformat's estimators contain a Model.
    if isinstance(fitted, Model):
        model = fitted
    else:
        from bpformat.training.fitted_models import import_model_for_table

        role_names = (split_target(config.target, table)[0], config.id, config.keep, config.drop)
        excluded_positions = ColumnRoles.from_names(table, role_names, []).non_feature_positions
        model, table = import_model_for_table(fitted, table, excluded_positions)
    if config.ratio is not None or config.trees not in (None, model.trees) or config.depth not in (None, model.depth):
        raise InputError(
            f"The fitted forest has {model.trees} trees of depth {model.depth}; omit trees, depth and ratio."
        )
    dropped_positions = set(map(table.find_column, list_column_names(config.drop, table)))
    for name in (model.schema.names[index] for index in model.used_features if dropped_positions):
        if isinstance(name, str) and table.has_column(name) and table.find_column(name) in dropped_positions:
            raise InputError(
                f"The fitted forest tests column {name!r}, so the codes would encode it despite drop=; "
                "use a forest that was fitted without it."
            )
    return model, table


def _require_known_classes(class_weight: StoredClassWeight, sample: TrainingSample) -> None:
    if isinstance(class_weight, list) and sample.labels:
        [classes] = sample.labels.classes
        if unknown := {value for value, _ in class_weight} - set(classes):
            raise InputError(
                f"class_weight has the unknown class {min(unknown)!r}; the first classes are {classes[:5]}."
            )


def _validate_user_metadata(metadata: Mapping[str, object] | None) -> Record:
    try:
        if not isinstance(metadata or {}, Mapping):
            raise TypeError(f"got a {type(metadata).__name__}")
        return json.loads(json.dumps(dict(metadata or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"metadata must be a dict of strings, numbers, lists and dicts ({error}).") from None
