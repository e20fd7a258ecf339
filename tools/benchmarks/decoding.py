"""Decoded rows compared with the source, and the size of the column statistics."""

from dataclasses import replace

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import bpformat as bp
from benchmarks import print_header, print_row
from bpformat.layouts.registry import open_dataset_file, write_dataset_file

TABLES = ("breast_cancer", "scene", "fashion_mnist_2_4", "adult", "diamonds", "ijcnn1", "covertype")
ADULT_COLUMNS = ("workclass", "native-country", "capital-gain", "hours-per-week")


def run_benchmark(context):
    directory = context.temporary_directory
    for _, table in replace(context, requested_tables=None).iter_tables("adult"):
        print_header("adult, decoded with", *ADULT_COLUMNS, "LightGBM AUC")
        training, test = train_test_split(table, test_size=0.2, random_state=0)
        dataset = bp.compress(training, directory / "decoded", target="target", threads=context.threads)
        print_row("source", *[""] * len(ADULT_COLUMNS), f"{measure_auc(training, training, test):.4f}")
        stripped = bp.open(write_without_statistics(directory / "decoded", directory / "stripped"))
        for name, source in ("stored statistics", dataset), ("codes only", stripped):
            decoded = source.decode()
            matches = (measure_matches(decoded[column], training[column]) for column in ADULT_COLUMNS)
            print_row(name, *matches, f"{measure_auc(decoded, training, test):.4f}")
    print_header("Table", "Columns", "Archive without statistics", "Growth in bytes", "Growth")
    for name, table in context.iter_tables(*TABLES):
        path = directory / name
        bp.compress(table, path, target="target", layout="archive", threads=context.threads).close()
        base_size = write_without_statistics(path, directory / f"{name}.stripped").stat().st_size
        growth = path.stat().st_size - base_size
        print_row(name, table.shape[1], f"{base_size / 1000:,.1f} KB", growth, f"{growth / base_size:.2%}")


def write_without_statistics(source_path, output_path):
    with open_dataset_file(source_path) as file:
        source = file.open_row_source()
        metadata = replace(source.metadata, columns=())
        write_dataset_file(output_path, "archive", metadata, source.iter_batches(), overwrite=False, threads=None)
    return output_path


def measure_matches(decoded, source):
    """Return the fractions of the decoded cells, and of all cells, that equal the source."""
    decoded, source = (column.astype(object).to_numpy(na_value=None) for column in (decoded, source))
    is_equal = decoded == source
    return f"{is_equal[np.not_equal(decoded, None)].mean():.1%} ({is_equal.mean():.1%} of all)"


def measure_auc(features, training, test):
    """Train LightGBM on `features`, which has the rows of `training`, and score it on the source's test rows."""
    source = training.drop(columns="target")
    dtypes = dict.fromkeys(source, float) | dict(source.select_dtypes(exclude="number").astype("category").dtypes)
    model = LGBMClassifier(verbose=-1, n_jobs=1).fit(features[list(source)].astype(dtypes), training["target"])
    return roc_auc_score(test["target"], model.predict_proba(test[list(source)].astype(dtypes))[:, 1])
