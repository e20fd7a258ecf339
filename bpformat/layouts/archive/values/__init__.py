"""The lossless column codec (`spec/values.md`)."""

from bpformat.layouts.archive.values.codec import compute_chunk_rows, decode_columns, encode_columns

__all__ = ["compute_chunk_rows", "decode_columns", "encode_columns"]
