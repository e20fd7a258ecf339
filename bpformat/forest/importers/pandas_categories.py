"""Matching of LightGBM's category lists, which it stores in column order but without names, to columns."""

from collections.abc import Callable, Sequence

from bpformat.errors import InputError
from bpformat.forest.importers.common import Categories, ColumnSample, normalize_value

type _Constraint = Callable[[int, Categories], bool]
"""Returns whether a column may have a category list."""


def match_category_columns(
    category_lists: list[Categories], feature_infos: list[str], sample_column: Callable[[int], ColumnSample]
) -> dict[int, Categories]:
    """Return the category list of each column that was a pandas categorical, or raise `InputError` if ambiguous."""
    columns = range(len(feature_infos))

    def has_categorical_dtype(column: int, _: Categories) -> bool:
        return sample_column(column).is_categorical

    def has_valid_codes(column: int, categories: Categories) -> bool:
        info = feature_infos[column]
        observed = [] if info == "none" else map(float, info.strip("[]").split(":"))
        return all(code.is_integer() and -1 <= code < len(categories) for code in observed)

    def has_some_values(column: int, categories: Categories) -> bool:
        return not sample_column(column).values.isdisjoint(map(normalize_value, categories))

    def has_no_other_values(column: int, categories: Categories) -> bool:
        return sample_column(column).values.issubset(map(normalize_value, categories))

    def is_declared(column: int, _: Categories) -> bool:
        return not feature_infos[column].startswith("[")

    # LightGBM itself matches by dtype. A file has none, and `categorical_feature` may name other columns.
    candidates: list[_Constraint] = [has_valid_codes, has_categorical_dtype, has_some_values, has_no_other_values]
    if all(categories == list(range(len(categories))) for categories in category_lists):
        candidates.append(is_declared)  # Values equal codes, so every remaining match is equivalent.
    constraints: list[_Constraint] = []
    for candidate in candidates:
        if first := _match_in_order(category_lists, columns, [*constraints, candidate]):
            constraints.append(candidate)
            if first[::-1] == _match_in_order(category_lists[::-1], columns[::-1], constraints):
                return dict(zip(first, category_lists, strict=True))
    if first and is_declared in constraints:
        return dict(zip(first, category_lists, strict=True))
    raise InputError(
        "The model does not record which of its columns were pandas categoricals; "
        "pass a DataFrame in which exactly those columns have the category dtype."
    )


def _match_in_order(
    category_lists: list[Categories], columns: Sequence[int], constraints: list[_Constraint]
) -> list[int]:
    """Give each list the next column that satisfies the constraints. Return no columns if that is impossible."""
    remaining_columns, matches = iter(columns), []
    for categories in category_lists:
        valid_columns = (
            column for column in remaining_columns if all(test(column, categories) for test in constraints)
        )
        if (match := next(valid_columns, None)) is None:
            return []
        matches.append(match)
    return matches
