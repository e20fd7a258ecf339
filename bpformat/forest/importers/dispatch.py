"""Conversion of another library's fitted model to a forest that routes every row to the same leaves."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bpformat.errors import InputError
from bpformat.forest.importers.common import ColumnSample, ColumnSampler, ImportedModel, make_not_fitted_error
from bpformat.forest.importers.lightgbm import import_lightgbm
from bpformat.forest.importers.sklearn import import_sklearn
from bpformat.forest.importers.xgboost import import_xgboost

__all__ = ["ImportedModel", "import_model"]


def import_model(model: object, sample_column: ColumnSampler = lambda index, name: ColumnSample()) -> ImportedModel:
    """Convert the trees that `model` predicts with. Only the model's own library is loaded."""
    if hasattr(model, "__sklearn_is_fitted__") and not model.__sklearn_is_fitted__():
        raise make_not_fitted_error(model)
    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    # scikit-learn is last, because the other libraries' estimators also inherit from its classes.
    importers: dict[str, Callable[[Any], ImportedModel]] = {
        "xgboost": import_xgboost,
        "lightgbm": partial(import_lightgbm, sample_column=sample_column),
        "sklearn": import_sklearn,
    }
    for library, importer in importers.items():
        if library in libraries:
            return importer(model)
    raise InputError(
        f"A {type(model).__name__} is not a tree model; pass a fitted scikit-learn, XGBoost or LightGBM model."
    )
