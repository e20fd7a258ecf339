import hashlib
import itertools
import json
import pickle
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.ensemble import ExtraTreesClassifier

import bpformat as bp
from bpformat.core.batch import rebatch
from bpformat.forest.layers import Layer
from bpformat.forest.leaf_values import LeafValues
from bpformat.layouts import registry
from bpformat.layouts.base import HDF5_LAYOUTS
from bpformat.layouts.hdf5 import arrays, matrix, row_source
from bpformat.typing import LAYOUTS
from tests.layouts.hdf5.samples import make_table, read_contents, write_sample

parametrize_layouts = pytest.mark.parametrize("name", ["a.h5", "a.ercp.h5"])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 48)
    monkeypatch.setattr(row_source, "_MAX_BATCH_ROWS", 17)
    monkeypatch.setattr(matrix, "_MAX_ENTRIES_PER_CHUNK", 100)


def make_table_with_all_types(row_count=60):
    integers = pd.Series(np.arange(row_count))
    columns = {
        "huge": np.iinfo(np.uint64).max - np.arange(row_count, dtype=np.uint64),
        "tiny": integers.astype("Int8"),
        "flag": (integers % 3 == 0).astype("boolean"),
        "single": (integers / 7).astype("float32"),
        "when": pd.Series(pd.date_range("2020-01-01", periods=row_count, freq="7ns", tz="Europe/Paris")),
        "span": pd.to_timedelta(integers, unit="s"),
        "short": integers.map(lambda n: "é " * (n % 4)),
        "long": integers.map(lambda n: "ü" * n * 5),
        "zeros": integers.map(lambda n: f"a\0{n}\0"),
        "grade": pd.Series(pd.Categorical([np.inf, 0.1] * (row_count // 2), [np.inf, 5.0, 0.1], ordered=True)),
    }
    kept = pd.DataFrame(
        {name: column if name == "huge" else column.mask(integers % 5 == 1) for name, column in columns.items()}
    )
    return pd.concat([make_table(row_count), kept], axis=1).assign(key=integers.map("k{}".format)), list(kept)


def read_matrix(file):
    group = file["ercp"]
    return csr_array((group["data"][:], group["indices"][:], group["indptr"][:]), shape=group["shape"][:])


@pytest.mark.parametrize(
    ("name", "layout"), [("a.h5", "hdf5"), ("a.HDF5", "hdf5"), ("a.ercp.h5", "ercp"), ("a.h5.bitpaths", "mapped")]
)
def test_layout_is_chosen_by_suffix_and_detected_from_contents(tmp_path, name, layout):
    assert bp.open(write_sample(tmp_path / name).rename(tmp_path / "no_suffix")).info()["layout"] == layout


def test_explicit_layout_overrides_suffix():
    assert registry.resolve_layout("a.h5", "ercp") == "ercp"


def test_ercp_layout_applies_ercp_defaults(tmp_path):
    info = bp.open(write_sample(tmp_path / "a.ercp.h5")).info()
    assert (info["forest"], info["metric"]) == ("extra", "ercp")
    assert min(info["parts"].values()) > 0 and sum(info["parts"].values()) == info["bytes"]


def test_indirect_conversion_gives_same_bytes_as_direct_conversion(tmp_path, small_chunks):
    frame, kept = make_table_with_all_types()
    options = {"target": "label", "id": "key", "keep": kept, "class_weight": {"née": 2}, "metadata": {"é": [1, None]}}
    bp.compress(frame, tmp_path / "mapped", trees=3, depth=3, **options)
    for layout in LAYOUTS[1:]:
        ds = bp.convert(tmp_path / "mapped", tmp_path / layout, layout=layout)
        bp.verify(tmp_path / layout)
        pd.testing.assert_frame_equal(ds.kept, frame[kept].set_axis(ds.ids), check_names=False)
    for source, layout in itertools.product(LAYOUTS, repeat=2):
        bp.convert(tmp_path / source, tmp_path / f"{source}-{layout}", layout=layout)
        assert (tmp_path / f"{source}-{layout}").read_bytes() == (tmp_path / layout).read_bytes(), (source, layout)


@parametrize_layouts
def test_query_results_match_mapped_layout(tmp_path, name):
    mapped = bp.open(write_sample(tmp_path / "a.bitpaths"))
    ds = pickle.loads(pickle.dumps(bp.convert(tmp_path / "a.bitpaths", tmp_path / name)))
    with ThreadPoolExecutor(2) as pool:
        for precedents in pool.map(ds.precedents, [make_table(9)] * 2):
            pd.testing.assert_frame_equal(precedents, mapped.precedents(make_table(9)))


@pytest.mark.parametrize("layout", HDF5_LAYOUTS)
def test_bytes_are_independent_of_batch_size_threads_and_time(tmp_path, layout, small_chunks):
    source = registry.open_dataset_file(write_sample(tmp_path / "a.bitpaths")).open_row_source()
    for size, threads in (1, 1), (23, 2):
        batches = rebatch(source.iter_batches(), size)
        registry.write_dataset_file(
            tmp_path / str(size), layout, source.metadata, batches, overwrite=False, threads=threads
        )
    assert (tmp_path / "1").read_bytes() == (tmp_path / "23").read_bytes()
    with h5py.File(tmp_path / "1") as file:
        names = ["."]
        file.visit(names.append)
        assert {h5py.h5o.get_info(file[name].id).ctime for name in names} == {0}


@pytest.mark.parametrize("layout", HDF5_LAYOUTS)
def test_empty_dataset_round_trips(tmp_path, layout):
    metadata = registry.open_dataset_file(write_sample(tmp_path / "a.bitpaths")).open_row_source().metadata
    registry.write_dataset_file(tmp_path / "empty", layout, metadata, [], overwrite=False, threads=1)
    bp.verify(tmp_path / "empty")
    assert bp.open(tmp_path / "empty").labels.shape == (0,)


def test_h5py_reads_and_verifies_file_following_spec(tmp_path, small_chunks):
    frame, kept = make_table_with_all_types()
    ds = bp.compress(frame, tmp_path / "a.h5", target="label", id="key", keep=kept, trees=3, depth=3)
    with h5py.File(tmp_path / "a.h5") as file:
        assert (file.attrs["format"], file.attrs["version"]) == (b"bpformat", 1)
        assert hashlib.sha256(file["manifest"][0]).hexdigest().encode() == file.attrs["checksum"]
        array_records, names = json.loads(file["manifest"][0])["arrays"], []
        file.visit(names.append)
        assert {name for name in names if isinstance(file[name], h5py.Dataset)} == {"manifest", *array_records}
        for name, record in array_records.items():
            starts = range(0, len(file[name]), record["block"])
            assert [zlib.crc32(file[name][start : start + record["block"]]) for start in starts] == record["checksums"]
        assert np.array_equal(file["codes"], ds.codes())
        assert file["labels"].asstr()[:].tolist() == frame["label"].tolist()
        assert file["ids"].asstr()[:].tolist() == frame["key"].tolist()
        np.testing.assert_array_equal(file["kept/single"], frame["single"])
        assert np.array_equal(file["missing/tiny"], frame["tiny"].isna())
        start, stop = file["kept/long/offsets"][59:]
        assert file["kept/long/data"][start:stop].tobytes().decode() == frame["long"][59]


def test_stored_csr_matrix_matches_decision_path_of_imported_forest(tmp_path, small_chunks):
    frame = make_table()
    model = ExtraTreesClassifier(4, max_leaf_nodes=7, random_state=0).fit(frame[["x", "y"]], frame["label"])
    bp.compress(frame, tmp_path / "a.ercp.h5", target="label", forest=model)
    with h5py.File(tmp_path / "a.ercp.h5") as file:
        assert np.array_equal(read_matrix(file).toarray(), model.decision_path(frame[["x", "y"]])[0].toarray())


@parametrize_layouts
def test_stacked_forest_layers_round_trip(tmp_path, name):
    base = bp.open(write_sample(tmp_path / "base.bitpaths", trees=2)).forest
    leaf_count = int(base.forest.is_leaf.sum())
    values = LeafValues(
        2, np.arange(leaf_count + 1), np.arange(leaf_count, dtype=np.int32) % 2, np.ones(leaf_count, np.float32)
    )
    stacked = replace(base, layers=(Layer(base.forest, values), Layer(base.forest)))
    ds = bp.compress(make_table(), tmp_path / name, target="label", keep="note", forest=stacked)
    bp.verify(tmp_path / name)
    assert ds.forest.fingerprint == stacked.fingerprint != base.fingerprint
    assert np.array_equal(ds.encode(make_table()), ds.codes())
    with h5py.File(tmp_path / name) as file:
        assert np.array_equal(file["layers/0/shares"], values.probabilities)


@pytest.mark.parametrize(("names", "dataset_names"), [(["p", "q r"], ["p", "q r"]), (["a/b", "."], ["0", "1"])])
def test_columns_are_stored_by_name_or_position(tmp_path, names, dataset_names):
    frame = make_table().rename(columns=dict(zip(["label", "note"], names, strict=True)))
    ds = bp.compress(frame, tmp_path / "a.h5", target=names, task="classification", trees=2)
    assert ds.labels.tolist() == frame[names].to_numpy().tolist()
    with h5py.File(tmp_path / "a.h5") as file:
        assert list(file["labels"]) == dataset_names


@parametrize_layouts
def test_open_dataset_is_isolated_from_file_replacement(tmp_path, name):
    ds = bp.open(write_sample(tmp_path / name))
    write_sample(tmp_path / name, row_count=20, overwrite=True)
    assert ds.labels.tolist() == make_table()["label"].tolist()
    ds.refresh()
    assert len(ds.labels) == 20


def test_in_place_conversion(tmp_path):
    before = read_contents(write_sample(tmp_path / "a.h5"))
    bp.convert(tmp_path / "a.h5", tmp_path / "a.h5", overwrite=True)
    assert read_contents(tmp_path / "a.h5") == before


def test_failed_write_preserves_old_file_and_removes_temporary_file(tmp_path):
    before = write_sample(tmp_path / "a.h5").read_bytes()
    source = registry.open_dataset_file(tmp_path / "a.h5").open_row_source()

    def iter_interrupted_batches():
        yield from source.iter_batches()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        registry.write_dataset_file(
            tmp_path / "a.h5", "ercp", source.metadata, iter_interrupted_batches(), overwrite=True, threads=1
        )
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file size limit (RLIMIT_FSIZE).")
def test_full_disk_raises_os_error_and_exits_cleanly(tmp_path):
    write_sample(tmp_path / "a.h5")
    script = """if True:
        import errno, os, resource, bpformat as bp
        bp.convert("a.h5", "b.h5")
        os.remove("b.h5")
        for size in range(0, os.path.getsize("a.h5"), 250):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))
            try:
                bp.convert("a.h5", "b.h5")
            except OSError as error:
                assert error.errno == errno.EFBIG, error
            assert os.listdir() == ["a.h5"]
    """
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_info_imports_no_heavy_library_and_unclosed_file_exits_cleanly(tmp_path):
    write_sample(tmp_path / "a.ercp.h5")
    script = """if True:
        import sys
        from bpformat import cli
        from bpformat.layouts import registry
        assert cli.main(["info", "a.ercp.h5"]) == 0
        assert not {"numba", "pandas", "pyarrow", "scipy"} & set(sys.modules)
        sys.left_open = registry.open_dataset_file("a.ercp.h5")
    """
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert "(ercp)" in process.stdout
