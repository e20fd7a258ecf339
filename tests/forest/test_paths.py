import numpy as np
import pytest

from bpformat.errors import InputError
from bpformat.forest.encoder import Encoder, leaves_to_codes
from bpformat.forest.paths import are_well_formed, codes_to_leaves
from tests.forest.arbitrary import make_arbitrary_forest, make_arbitrary_matrix


@pytest.mark.parametrize("seed", range(20))
def test_codes_decode_to_their_leaves(seed):
    rng = np.random.default_rng(seed)
    forest = make_arbitrary_forest(rng)
    leaves = Encoder(forest).find_leaves(make_arbitrary_matrix(rng))
    codes = leaves_to_codes(forest, leaves)
    assert np.array_equal(codes_to_leaves(forest, codes), leaves)
    assert are_well_formed(forest, codes).all()


@pytest.mark.parametrize("seed", range(20))
def test_arbitrary_bytes_decode_to_a_leaf_of_each_tree(seed):
    rng = np.random.default_rng(seed)
    forest = make_arbitrary_forest(rng)
    leaves = codes_to_leaves(forest, rng.integers(256, size=(200, forest.code_bytes), dtype=np.uint8))
    assert forest.is_leaf[leaves].all()
    assert ((forest.tree_offsets[:-1] <= leaves) & (leaves < forest.tree_offsets[1:])).all()


def test_flipped_padding_bit_is_detected():
    rng = np.random.default_rng(0)
    forest = make_arbitrary_forest(rng)
    codes = Encoder(forest).encode(make_arbitrary_matrix(rng, 2))
    codes[1, -1] ^= 1
    assert are_well_formed(forest, codes).tolist() == [True, False]


def test_codes_of_the_wrong_width_are_rejected():
    forest = make_arbitrary_forest(np.random.default_rng(0))
    with pytest.raises(InputError, match="codes must be uint8"):
        codes_to_leaves(forest, np.zeros((1, forest.code_bytes - 1), np.uint8))
