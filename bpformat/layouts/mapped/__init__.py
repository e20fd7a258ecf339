"""The mapped layout of `spec/mapped.md`."""
