"""Write golden files from generated data, and their expected results as JSON.

The files in the repository are frozen: every later version must continue to read them. Use this to add a new case.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def format_json(expected: dict[str, object]) -> str:
    """Serialize the expected results with one line per row and per query."""

    def format_compact(value: object) -> str:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)

    def format_value(value: object) -> str:
        if isinstance(value, list) and isinstance(value[0], list | dict):
            return "[\n" + ",\n".join(map(format_compact, value)) + "\n]"
        return format_compact(value)

    return "{\n" + ",\n".join(f'"{key}": {format_value(value)}' for key, value in expected.items()) + "\n}\n"


def main(arguments: list[str] | None = None) -> None:
    from tests.conformance.generators.binned_tree import TREE_CASES
    from tests.conformance.generators.extensions import EXTENSION_CASES
    from tests.conformance.generators.invalid import generate_invalid
    from tests.conformance.generators.valid import CASES

    generators = CASES | EXTENSION_CASES | TREE_CASES | {"invalid": generate_invalid}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=generators, metavar="CASE", help=f"any of {', '.join(generators)}")
    parser.add_argument("--output-directory", type=Path, default=ROOT / "tests/conformance/golden")
    parser.add_argument("--replace", action="store_true", help="overwrite existing files, although they are frozen")
    options = parser.parse_args(arguments)
    output_directory = options.output_directory
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory)
        for name in options.cases:
            stem = staging_directory / name
            expected = generators[name](stem, random.Random(name))
            stem.with_suffix(".json").write_bytes(format_json(expected).encode())
        existing = sorted(path.name for path in staging_directory.iterdir() if (output_directory / path.name).exists())
        if existing and not options.replace:
            sys.exit(
                f"{output_directory} already contains {', '.join(existing)}. "
                "Golden files are frozen; pass --replace to overwrite them."
            )
        for source in filter(Path.is_file, staging_directory.rglob("*")):
            destination = output_directory / source.relative_to(staging_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_bytes(source.read_bytes())


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))  # The generators are in the tests package.
    main()
