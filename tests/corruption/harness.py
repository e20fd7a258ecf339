"""The fuzz target that the tests run briefly and `tools/fuzz.py` runs at length."""

import bpformat as bp
from tests.corruption.mutations import apply_mutations, disassemble_file
from tests.corruption.queries import OUTPUT_LAYOUTS, REJECTED, run_queries
from tests.corruption.samples import create_sample

CORRUPTION_ERRORS = (bp.CorruptFileError, bp.UnsupportedVersionError)


class FuzzTarget:
    """One sample file. Each public method replaces it with a modified copy, and returns whether that is rejected."""

    def __init__(self, kind, directory):
        self.kind = kind
        self._path, self._mutated_path = create_sample(kind, directory)
        self.original_bytes = self._mutated_path.read_bytes()
        self._expected = run_queries(kind, self._path, allowed_errors=())
        self._components, self._assemble = disassemble_file(self._mutated_path)

    def truncate_file(self, length):
        return self._check_corrupt_file(self.original_bytes[:length], all_queries=False)

    def flip_bits(self, offset, mask, all_queries=False):
        data = bytearray(self.original_bytes)
        data[offset] ^= mask
        return self._check_corrupt_file(data, all_queries)

    def mutate_structure(self, fuzz_input):
        """Mutate the file but keep its checksums valid. Queries may return anything, but raise only `bp.Error`."""
        self._replace_file(self._assemble(apply_mutations(self._components, fuzz_input)))
        layout = OUTPUT_LAYOUTS[sum(fuzz_input) % len(OUTPUT_LAYOUTS)]  # Conversion is the slowest query.
        return REJECTED in run_queries(self.kind, self._path, bp.Error, output_layouts=[layout]).values()

    def _check_corrupt_file(self, data, all_queries):
        """Assert that every query that is not rejected returns the original result."""
        self._replace_file(data)
        results = run_queries(self.kind, self._path, CORRUPTION_ERRORS, all_queries)
        mismatches = [name for name, result in results.items() if result != REJECTED and result != self._expected[name]]
        assert not mismatches, f"incorrect results for the queries {mismatches}"
        return REJECTED in results.values()

    def _replace_file(self, data):
        self._mutated_path.unlink()  # The previous file may still be memory-mapped.
        self._mutated_path.write_bytes(data)
