"""Utilities with no knowledge of tables, forests or file formats."""
