import numpy as np
import pytest

from bpformat.errors import InputError
from bpformat.forest.bounds import compute_bounds
from bpformat.forest.builder import Tree, build_forest
from bpformat.forest.encoder import Encoder, leaves_to_codes
from bpformat.forest.paths import are_well_formed, codes_to_leaves
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.codes import RowModel
from bpformat.layouts.archive.forest import pack_forest, unpack_forest
from bpformat.layouts.archive.splits import SplitTable
from spec.reference_reader import archive as reference
from tests.forest.arbitrary import make_arbitrary_forest, make_arbitrary_matrix
from tests.layouts.archive.samples import generate_full_forest


def pack_codes(forest, codes, hints=None):
    coder = ArithmeticCoder()
    RowModel(SplitTable(forest), len(codes)).code_chunk(
        coder, codes, np.zeros(len(codes), int) if hints is None else hints
    )
    return coder.finish()


def measure_bits_per_row(forest, feature_matrix, hints=None):
    """Check that the forest and the codes round-trip, and return the compressed bits per row."""
    codes, hints = (
        Encoder(forest).encode(feature_matrix),
        np.zeros(len(feature_matrix), int) if hints is None else hints,
    )
    coder = ArithmeticCoder(data := pack_codes(forest, codes, hints))
    model = RowModel(SplitTable(unpack_forest(pack_forest(forest))), len(codes))
    assert np.array_equal(model.code_chunk(coder, np.zeros_like(codes), hints), codes)
    coder.finish()
    return 8 * len(data) / len(codes)


def assert_reference_reader_agrees(forest, feature_matrix, hints):
    codes = Encoder(forest).encode(feature_matrix)
    reader = reference.CodeReader(reference.read_forest(pack_forest(forest)))
    expected = ["".join(map(str, bits[: forest.code_bits])) for bits in np.unpackbits(codes, axis=1)]
    assert reader.read_chunk(pack_codes(forest, codes, hints), hints.tolist()) == expected
    return reader


@pytest.mark.parametrize("seed", range(30))
def test_codes_round_trip_and_match_reference_reader(seed):
    rng = np.random.default_rng(seed)
    forest, feature_matrix, hints = make_arbitrary_forest(rng), make_arbitrary_matrix(rng), rng.integers(-2, 3, 100)
    assert measure_bits_per_row(forest, feature_matrix, hints) < forest.code_bits
    assert_reference_reader_agrees(forest, feature_matrix, hints)


def test_reference_reader_agrees_on_references_and_multiword_sets():
    rng = np.random.default_rng(0)
    series = rng.random(602)
    feature_matrix = np.column_stack([series[2:], series[1:-1], 1 - series[2:], rng.random(600)])
    reader = assert_reference_reader_agrees(generate_full_forest(rng, 5, 4, 4), feature_matrix, np.zeros(600, int))
    assert {(encoded_reference + 3) // 4 for encoded_reference in reader.references} == {0, 1, 2}
    categories = np.where(rng.random((80, 2)) < 0.1, np.nan, rng.integers(210, size=(80, 2)))
    assert_reference_reader_agrees(
        generate_full_forest(rng, 8, 3, 2, category_count=200), categories, np.zeros(80, int)
    )


@pytest.mark.parametrize("seed", range(20))
def test_code_is_rejected_if_and_only_if_infeasible(seed):
    rng = np.random.default_rng(seed)
    forest = make_arbitrary_forest(rng)
    noise = rng.integers(256, size=(40, forest.code_bytes), dtype=np.uint8)
    codes = np.concatenate([noise[:5], leaves_to_codes(forest, codes_to_leaves(forest, noise))])
    feasible_mask = are_well_formed(forest, codes) & compute_bounds(forest, codes).is_possible
    for code, is_feasible in zip(codes, feasible_mask, strict=True):
        if is_feasible:
            pack_codes(forest, code[None])
        else:
            with pytest.raises(InputError, match=f"The forest cannot produce the code {code.tobytes().hex()}"):
                pack_codes(forest, code[None])


def test_decided_splits_add_no_bits():
    rng = np.random.default_rng(0)
    assert measure_bits_per_row(generate_full_forest(rng, 3000, 2, 1), rng.random((2000, 1))) < np.log2(100) + 1.5


def test_category_is_coded_once_per_row():
    rng = np.random.default_rng(0)
    forest = generate_full_forest(rng, 40, 3, 1, category_count=1000)
    assert measure_bits_per_row(forest, rng.integers(1000, size=(3000, 1)).astype(float)) < np.log2(1000) + 1.5


def test_sorting_labels_and_repeated_rows_reduce_size():
    rng = np.random.default_rng(0)
    forest, feature_matrix = generate_full_forest(rng, 20, 5, 3), rng.random((4000, 3))
    shuffled_bits = measure_bits_per_row(forest, feature_matrix)
    assert measure_bits_per_row(forest, feature_matrix[np.argsort(feature_matrix[:, 0])]) < shuffled_bits - 4
    assert measure_bits_per_row(forest, feature_matrix, (feature_matrix[:, 0] * 8).astype(int)) < shuffled_bits - 2
    assert measure_bits_per_row(forest, np.repeat(feature_matrix[:200], 20, axis=0)) < shuffled_bits / 10


@pytest.mark.parametrize(
    ("tree_count", "depth", "column_count", "row_count"), [(1, 1, 1, 1), (1, 17, 10_000, 600), (300, 6, 10_000, 40)]
)
def test_extreme_forest_shapes_are_supported(tree_count, depth, column_count, row_count):
    rng = np.random.default_rng(0)
    forest, feature_matrix = (
        generate_full_forest(rng, tree_count, depth, column_count),
        rng.random((row_count, column_count), np.float32),
    )
    assert (
        measure_bits_per_row(forest, feature_matrix, rng.integers(1000, size=row_count))
        < 1.2 * forest.code_bits + 64 / row_count
    )


def test_depth_64_is_supported():
    left = np.where(np.arange(129) % 2 == 0, np.arange(129) + 1, -1)
    left[-1] = -1
    chain = Tree(left, left + 1, np.zeros(129, int), np.arange(129) / 128, np.ones(129, bool))
    forest = build_forest([chain] * 3, 1)
    assert forest.depth == 64
    assert measure_bits_per_row(forest, np.append(np.random.default_rng(0).random(999), np.nan)[:, None]) < 8
