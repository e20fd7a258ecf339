"""Files that share a forest, as one dataset: in this process, or on the workers of a Dask cluster."""
