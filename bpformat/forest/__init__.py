"""Forests over a feature matrix: training, importing, encoding rows as codes and decoding codes."""
