"""Top-k search over bit-packed codes."""
