"""The public functions and `Dataset`."""
