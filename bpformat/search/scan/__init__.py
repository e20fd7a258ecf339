"""The search kernel. `kernel.py` describes the algorithm."""
