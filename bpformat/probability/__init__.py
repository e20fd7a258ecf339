"""Probability trees: the joint distribution of a table, stored as conditional counts with one level per column."""
