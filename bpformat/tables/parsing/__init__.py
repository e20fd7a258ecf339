"""Parsing of text cells into typed values."""
