"""The entropy-coded archive layout, specified in `spec/archive.md`."""
