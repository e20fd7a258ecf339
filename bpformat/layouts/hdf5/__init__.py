"""The two layouts of `spec/hdf5.md`. The ERCP layout is the HDF5 layout plus the node-indicator matrix."""
