"""Readers and writers for each on-disk layout of a dataset."""
