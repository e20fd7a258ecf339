"""The package version, in a module that any other may import."""

__version__ = "1.1.0"
