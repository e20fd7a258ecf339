"""README.md: the two errors with which a reader rejects a file."""


class CorruptFileError(Exception):
    """The file violates a rule of the specification."""


class UnsupportedVersionError(Exception):
    """The file needs a newer reader."""


def check_rule(condition: object, rule: str) -> None:
    """Raise `CorruptFileError` unless `condition` is true."""
    if not condition:
        raise CorruptFileError(f"the file is corrupt: {rule}")
