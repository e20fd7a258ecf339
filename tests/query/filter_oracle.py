"""A table of cases with many ties, and brute-force results of filtered queries on it."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc

import bpformat as bp

TARGETS = ("label", "amount")
LEVELS = [0.1, 0.5, 0.9]
_CONDITIONS = [
    (None, lambda stored: stored["account"] >= 0),
    ("account>=20", lambda stored: stored["account"] >= 20),
    (
        ["region=north,east", "account!=3"],
        lambda stored: stored["region"].isin(["north", "east"]) & (stored["account"] != 3),
    ),
    (
        (pc.field("account") < 9) | (pc.field("region") == "west"),
        lambda stored: (stored["account"] < 9) | (stored["region"] == "west"),
    ),
]
_FILTERS = [
    ([], None),
    (["region"], "day"),
    (["account"], None),
    ([], "day"),
    (["region", "account"], "day"),
    (["region"], None),
]


def make_cases(row_count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(0, 6, (row_count, 3)), columns=["a", "b", "c"])
    return table.assign(
        label=np.where(table["a"] + rng.normal(size=row_count) > 2, "yes", "no"),
        amount=table["b"] + rng.integers(0, 40, row_count) / 8,
        region=rng.choice(["north", "east", "west", f"region{seed}", None], row_count),
        account=rng.integers(0, 60, row_count),
        day=pd.to_datetime(rng.integers(0, 40, row_count), unit="D").where(rng.random(row_count) < 0.9),
        key=[f"k{index}" for index in rng.permutation(row_count)],
    )


def _make_stored_rows(target):
    table = make_cases(400, 0).drop(columns=[name for name in TARGETS if name != target])
    options = {"target": target, "id": "key", "keep": ["region", "account", "day"], "missing_labels": "keep"}
    return table.assign(**{target: table[target].mask(table.index % 11 == 0)}), options | {"trees": 4, "depth": 4}


def write_file(directory, target):
    """Return the path and the live rows of a file with unlabeled, appended and deleted rows."""
    (table, options), path = _make_stored_rows(target), directory / "cases.bitpaths"
    bp.compress(table[:340], path, **options).close()
    bp.append(path, table[340:], missing_labels="keep")
    bp.delete(path, table["key"][::9])
    return path, table.drop(table.index[::9]).reset_index(drop=True)


def write_shards(directory, target):
    (table, options), path = _make_stored_rows(target), directory / "shards"
    path.mkdir()
    with bp.compress(table[:250], path / "0.bitpaths", **options) as first:
        options |= {"forest": first.forest, "task": first.info()["task"]}
    bp.compress(table[250:253], path / "1.bitpaths", **options).close()
    bp.compress(table[253:], path / "2.bitpaths", layout="archive", **options).close()
    return path, table


def compute_vote_weights(distances, k, weights):
    """Return each stored row's fraction of one query's vote. A row that may not vote has an infinite distance."""
    if not (k := min(k, np.isfinite(distances).sum())):
        return np.zeros(len(distances))
    limit = np.sort(distances)[k - 1]
    votes = (distances < limit) + (distances == limit) * (k - (distances < limit).sum()) / (distances == limit).sum()
    if weights == "distance":
        votes *= (distances == 0) if (distances == 0).any() else 1 / distances
    return votes / votes.sum()


def assert_matches_oracle(dataset, stored, target, seed):
    """Check every query method with options that depend on `seed`, for new rows and for the stored rows."""
    rng = np.random.default_rng(seed)
    (where, evaluate), (match_on, before) = _CONDITIONS[seed % 4 - seed // 6], _FILTERS[seed % 6]
    filters = {"where": where, "match_on": match_on, "before": before}
    k, weights = int(rng.choice([1, 4, 30, 1000])), str(rng.choice(["uniform", "distance"]))
    ids = stored["key"].to_numpy()
    for rows in (make_cases(25, seed + 1), None):
        queries = stored if rows is None else rows
        distances = np.bitwise_count(dataset.encode(queries)[:, None] ^ dataset.codes()).sum(axis=2).astype(float)
        distances[:, ~evaluate(stored)] = np.inf
        for name in match_on:
            query_values = queries[name].to_numpy()[:, None]
            distances[(query_values != stored[name].to_numpy()) | pd.isna(query_values)] = np.inf
        if before:
            distances[~(stored[before].to_numpy() < queries[before].to_numpy()[:, None])] = np.inf
        if rows is None:
            np.fill_diagonal(distances, np.inf)
        sorted_rows = [np.argsort(row, kind="stable")[: np.isfinite(row).sum()] for row in distances]
        votes = np.array(
            [compute_vote_weights(np.where(stored[target].isna(), np.inf, row), k, weights) for row in distances]
        )
        _assert_predictions(dataset, rows, stored[target], votes, {"k": k, "weights": weights, **filters})
        graph = dataset.kneighbors_graph(rows, k, **filters)
        assert [indices.tolist() for indices in np.split(graph.indices, graph.indptr[1:-1])] == [
            order[:k].tolist() for order in sorted_rows
        ]
        if rows is None:
            continue
        nearest, within = dataset.kneighbors(rows, k, **filters), dataset.radius_neighbors(rows, 3, **filters)
        for index, order in enumerate(sorted_rows):
            for actual, expected in [(nearest, order[:k]), (within, order[distances[index, order] <= 3])]:
                assert actual[0][index].tolist() == distances[index, expected].tolist()
                assert actual[1][index].tolist() == ids[expected].tolist()
        precedents, actual_votes = dataset.precedents(rows, k, ties="all", weights=weights, **filters), 0 * votes
        actual_votes[precedents["row"], pd.Index(ids).get_indexer(precedents["id"])] = precedents["weight"]
        np.testing.assert_allclose(actual_votes, votes, atol=1e-12)


def _assert_predictions(dataset, rows, labels, votes, options):
    has_voters = votes.any(axis=1)
    predictions = dataset.predict(rows, **options)
    np.testing.assert_array_equal(pd.isna(predictions), ~has_voters)
    if labels.name == "label":
        expected = np.where(has_voters[:, None], votes @ np.stack([labels == "no", labels == "yes"], axis=1), np.nan)
        np.testing.assert_allclose(dataset.predict_proba(rows, **options), expected, atol=1e-12)
        assert predictions[has_voters].tolist() == np.where(expected[has_voters, 1] > 0.5 + 1e-9, "yes", "no").tolist()
        return
    values = labels.fillna(0).to_numpy()
    np.testing.assert_allclose(predictions[has_voters], votes[has_voters] @ values, atol=1e-12)
    if rows is not None:
        cumulative = votes[:, values.argsort()].cumsum(axis=1)
        expected = np.sort(values)[(cumulative[:, :, None] >= np.array(LEVELS) - 1e-9).argmax(axis=1)]
        np.testing.assert_array_equal(
            dataset.predict_quantiles(rows, LEVELS, **options), np.where(has_voters[:, None], expected, np.nan)
        )
