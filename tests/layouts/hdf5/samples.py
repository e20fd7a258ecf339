import hashlib
import json
import zlib

import h5py
import numpy as np
import pandas as pd

import bpformat as bp


def make_table(row_count=60):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, row_count))
    return pd.DataFrame(
        {"x": x, "y": y, "label": np.where(x > y, "née", "other"), "note": rng.integers(9, size=row_count)}
    )


def write_sample(path, row_count=60, **options):
    options = {"target": "label", "keep": "note", "trees": 3, "depth": 3} | options
    bp.compress(make_table(row_count), path, **options).close()
    return path


def read_contents(path):
    with bp.open(path) as ds:
        info = {
            name: value for name, value in ds.info().items() if name not in ("path", "bytes", "parts", "file_ratio")
        }
        stored = ds.codes().tolist(), ds.ids.tolist(), ds.labels.tolist(), ds.kept["note"].tolist()
        return info, ds.forest.fingerprint, stored


def rewrite_hdf5_file(path, arrays=(), edit=lambda manifest: None):
    """Replace datasets and edit the manifest as a third-party writer would, with valid checksums."""
    with h5py.File(path, "r+") as file:
        manifest = json.loads(file["manifest"][0])
        for name, array in dict(arrays).items():
            del file[name]
            file[name] = array
            record = {"type": array.dtype.str, "shape": array.shape, "block": len(array)}
            manifest["arrays"][name] = record | {"checksums": [zlib.crc32(array)]}
        edit(manifest)
        text = json.dumps(manifest).encode()
        del file["manifest"]
        file["manifest"] = np.array([text])
        file.attrs["checksum"] = np.bytes_(hashlib.sha256(text).hexdigest())
