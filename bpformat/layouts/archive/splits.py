"""A forest's splits in the layout of the row kernel. Thresholds become positions on a scale common to all columns."""

import numpy as np

from bpformat._utils.arrays import lengths_to_offsets
from bpformat.errors import InputError
from bpformat.forest.structure import Forest

SCALE_BITS = 30
SCALE = 1 << SCALE_BITS
MAX_MASK_WORDS = 1 << 25

_NODE_DTYPE = np.dtype([("column", "i4"), ("position", "i4"), ("right", "u4"), ("missing_right", "u4")])


class SplitTable:
    """The splits of a forest, with compact numbering.

    The used columns are numbered from 0. So are the categories in a column's sets, followed by one number for all
    other categories.
    """

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self.column_count = len(forest.used_columns)
        columns = np.searchsorted(forest.used_columns, forest.column)
        threshold_counts = np.diff(forest.threshold_offsets)[forest.used_columns]
        has_threshold, has_set = ~forest.is_leaf & (forest.test >= 0), forest.test < 0
        self.nodes = np.zeros(forest.node_count, _NODE_DTYPE)
        """The `position` of a set split is the bitwise complement of its offset in `masks`."""
        self.nodes["column"] = np.where(forest.is_leaf, -1, columns)
        self.nodes["right"], self.nodes["missing_right"] = forest.right, forest.missing_right
        tests = forest.test[has_threshold].astype(np.int64)
        thresholds = forest.thresholds[forest.threshold_offsets[forest.column[has_threshold]] + tests]
        positions = (tests + 1) * SCALE // (threshold_counts[columns[has_threshold]] + 1)
        self.nodes["position"][has_threshold] = np.where(
            thresholds == np.inf, SCALE, positions
        )  # No value exceeds inf.
        self.domain_sizes = np.full(self.column_count, SCALE, np.int32)
        """The number of positions or categories of each column."""
        self.word_offsets = np.zeros(self.column_count, np.int64)
        """The offset of each categorical column's bit set in `all_categories`."""
        self.all_categories = np.zeros(0, np.int64)
        self.masks = np.zeros(0, np.int64)
        if has_set.any():
            self.nodes["position"][has_set] = ~self._build_masks(columns[has_set], ~forest.test[has_set])
        self.threshold_split_counts = np.bincount(columns[has_threshold], minlength=self.column_count)

    def _build_masks(self, split_columns: np.ndarray, split_sets: np.ndarray) -> np.ndarray:
        """Build a bit mask for each distinct pair of column and set, and return each split's offset in `masks`."""
        forest = self.forest
        pairs, split_pairs = np.unique(split_columns << 32 | split_sets, return_inverse=True)
        columns, sets = pairs >> 32, pairs & 0xFFFFFFFF
        set_sizes = np.diff(forest.set_offsets)[sets]
        _validate_word_count(set_sizes.sum())
        member_pairs = np.repeat(np.arange(len(pairs)), set_sizes)
        member_ranks = np.arange(len(member_pairs)) - lengths_to_offsets(set_sizes)[member_pairs]
        members = forest.set_members[forest.set_offsets[sets][member_pairs] + member_ranks]
        category_keys, categories = np.unique(columns[member_pairs] << 32 | members, return_inverse=True)
        category_counts = np.bincount(category_keys >> 32, minlength=self.column_count)
        categories -= lengths_to_offsets(category_counts)[columns[member_pairs]]
        self.domain_sizes[columns] = category_counts[columns] + 1

        word_counts = np.zeros(self.column_count, np.int64)
        word_counts[columns] = (self.domain_sizes[columns] + 63) >> 6
        _validate_word_count(word_counts[columns].sum())
        self.word_offsets = lengths_to_offsets(word_counts)[:-1]
        self.all_categories = np.full(word_counts.sum(), -1, np.int64)
        last_words = (self.word_offsets + word_counts - 1)[columns]
        padding_bits = (-self.domain_sizes[columns] & 63).astype(np.uint64)
        self.all_categories.view(np.uint64)[last_words] = ~np.uint64(0) >> padding_bits

        mask_offsets = lengths_to_offsets(word_counts[columns])
        self.masks = np.zeros(mask_offsets[-1], np.int64)
        np.bitwise_or.at(self.masks, mask_offsets[member_pairs] + (categories >> 6), 1 << (categories & 63))
        return mask_offsets[split_pairs]


def _validate_word_count(word_count: int) -> None:
    if word_count > MAX_MASK_WORDS:
        raise InputError(
            f"The forest's category sets need {word_count} words, which exceeds the archive limit of {MAX_MASK_WORDS}; "
            "use the mapped layout."
        )
