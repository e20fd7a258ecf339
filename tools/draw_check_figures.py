"""Draw the figures of docs/checking.md: python tools/draw_check_figures.py OUTPUT_DIRECTORY"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes, load_digits
from sklearn.manifold import TSNE

import bpformat as bp
from bpformat._utils.plotting import ACCENT_COLOR, PRIMARY_COLOR, create_figure, save_figures


def draw_drift(directory):
    table = load_diabetes(as_frame=True, scaled=False).frame.sample(frac=1, random_state=0)
    stored, new = table[:250], table[250:].copy()
    new["s1"] /= 38.67
    new["bp"] = new["bp"].where(new["age"] > 55)
    with bp.compress(stored, directory / "diabetes.bitpaths", target="target", task="regression") as dataset:
        drift = dataset.measure_drift(new).sort_values("distance")
    figure = create_figure(6.4, 3.4, "constrained")
    axes = figure.subplots()
    for is_drifted, rows in drift.groupby("drifted"):
        color, label = (ACCENT_COLOR, "drifted") if is_drifted else (PRIMARY_COLOR, "not drifted")
        axes.bar_label(axes.barh(rows.index, rows["distance"], color=color, label=label), fmt="%.2f", padding=3)
    axes.set(xlabel="Distance from the stored distribution", xlim=(0, 1.1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


def draw_map(directory):
    digits = load_digits(as_frame=True).frame
    digits.loc[::100, "target"] = (digits["target"] + 5) % 10
    with bp.compress(digits, directory / "digits.bitpaths", target="target", task="classification") as dataset:
        suspects = dataset.find_label_errors()["id"][:18]
        graph = dataset.kneighbors_graph(k=100, mode="distance")
    points = TSNE(metric="precomputed", init="random", random_state=0).fit_transform(graph)
    figure = create_figure(6.4, 5.2, "constrained")
    axes = figure.subplots()
    dots = axes.scatter(*points.T, s=8, c=digits["target"], cmap="tab10", linewidths=0)
    rings = axes.scatter(*points[suspects].T, s=70, facecolors="none", edgecolors="black")
    handles, labels = dots.legend_elements(num=None)
    figure.legend([*handles, rings], [*labels, "suspect"], title="Label", loc="outside right center", frameon=False)
    axes.set_axis_off()
    print(f"{np.count_nonzero(suspects % 100 == 0)} of {len(suspects)} suspects have a changed label")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, metavar="OUTPUT_DIRECTORY")
    output_directory = parser.parse_args().output_directory
    with tempfile.TemporaryDirectory() as directory:
        for name, draw_figure in ("drift-by-column.png", draw_drift), ("neighbor-map.png", draw_map):
            save_figures([draw_figure(Path(directory))], output_directory / name, overwrite=True)


if __name__ == "__main__":
    main()
