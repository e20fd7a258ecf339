"""Lossless conversion of runs of floats to integers: decimal digits if a run has few, otherwise the floats' bits."""

import numpy as np

_EXPONENTS = range(-22, 23)  # float64 represents the powers of ten up to 10**22 exactly.
_MAX_SIGNIFICAND = 1 << 51
_INFINITY_SENTINEL = 10**18

BINARY_ENCODING = 2 * len(_EXPONENTS)
"""The last encoding. In a lower encoding `2e + h`, an integer represents `(integer + h / 2) / 10**(e - 22)`."""


def encode_floats(floats: np.ndarray, run_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return order-preserving int64 values, and for each run an encoding that represents all of its floats."""
    integers, encodings = to_ordered_bits(floats), np.full(len(run_lengths), BINARY_ENCODING)
    run_stops = np.cumsum(run_lengths)
    pending_runs = np.flatnonzero(run_lengths)
    max_magnitude = float(np.abs(floats[np.isfinite(floats)]).max(initial=1))
    coarsest_encoding = 2 * max(_EXPONENTS.index(0) - len(str(int(max_magnitude))), 0)
    for encoding in range(coarsest_encoding, BINARY_ENCODING):
        if not len(pending_runs):
            break
        # Nearly every encoding fails on a run's first or last value, which saves a pass over the rest.
        _, is_last_exact = _to_decimal(floats[run_stops[pending_runs] - 1], encoding)
        _, is_first_exact = _to_decimal(floats[run_stops[pending_runs] - run_lengths[pending_runs]], encoding)
        runs = pending_runs[is_last_exact & is_first_exact]
        if len(runs):
            lengths = run_lengths[runs]
            stops = np.cumsum(lengths)
            indices = np.arange(stops[-1]) + np.repeat(run_stops[runs] - stops, lengths)
            significands, is_exact = _to_decimal(floats[indices], encoding)
            is_run_exact = np.logical_and.reduceat(is_exact, stops - lengths)
            is_accepted = np.repeat(is_run_exact, lengths)
            integers[indices[is_accepted]], encodings[runs[is_run_exact]] = significands[is_accepted], encoding
            pending_runs = pending_runs[encodings[pending_runs] == BINARY_ENCODING]
    return integers, encodings


def decode_floats(integers: np.ndarray, run_lengths: np.ndarray, encodings: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Invert `encode_floats`."""
    floats = _convert_sign_magnitude(integers.astype(f"i{dtype.itemsize}")).view(dtype)
    value_encodings = np.repeat(encodings.astype(np.uint8), run_lengths)
    for encoding in np.unique(encodings[encodings != BINARY_ENCODING]).tolist():
        is_selected = value_encodings == encoding
        floats[is_selected] = _from_decimal(integers[is_selected], encoding, dtype)
    return floats


def get_radixes(encodings: np.ndarray) -> np.ndarray:
    return np.where(encodings == BINARY_ENCODING, 2, 10)


def to_ordered_bits(floats: np.ndarray) -> np.ndarray:
    """Return the floats' integers in `BINARY_ENCODING`."""
    return _convert_sign_magnitude(_view_bits(floats)).astype(np.int64)


def _view_bits(floats: np.ndarray) -> np.ndarray:
    return floats.view(f"i{floats.itemsize}")


def _convert_sign_magnitude(bits: np.ndarray) -> np.ndarray:
    """Convert sign-magnitude to two's complement, or the reverse. Negative zero maps to the minimum integer."""
    sign_bit = np.iinfo(bits.dtype).min
    return np.where((bits < 0) & (bits != sign_bit), sign_bit - bits, bits)


def _to_decimal(floats: np.ndarray, encoding: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest significands in a decimal encoding, and whether each decodes to the original bits."""
    with np.errstate(all="ignore"):
        nearest = np.rint(
            _scale_by_power_of_ten(floats.astype(np.float64), _EXPONENTS[encoding >> 1]) - (encoding & 1) / 2
        )
        is_in_range = np.abs(nearest) < _MAX_SIGNIFICAND
        significands = np.where(is_in_range, nearest, np.copysign(_INFINITY_SENTINEL, nearest)).astype(np.int64)
    return significands, _view_bits(_from_decimal(significands, encoding, floats.dtype)) == _view_bits(floats)


def _from_decimal(significands: np.ndarray, encoding: int, dtype: np.dtype) -> np.ndarray:
    finite = _scale_by_power_of_ten(significands + (encoding & 1) / 2, -_EXPONENTS[encoding >> 1])
    with np.errstate(over="ignore"):
        return np.where(np.abs(significands) == _INFINITY_SENTINEL, np.copysign(np.inf, finite), finite).astype(dtype)


def _scale_by_power_of_ten(floats: np.ndarray, exponent: int) -> np.ndarray:
    return floats * float(10**exponent) if exponent >= 0 else floats / float(10**-exponent)
