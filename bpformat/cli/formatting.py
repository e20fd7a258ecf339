"""Human-readable descriptions of a file."""

from collections.abc import Mapping
from typing import Any

from bpformat.api.display import format_column_summary, join_values, tabulate_columns

LOSSY_WARNING = (
    "The file is lossy: feature values cannot be recovered exactly, as they can with --lossless. "
    "It is not anonymous: codes often identify categories and small integers (see bpformat info --columns)."
)

_MAX_DISPLAYED_NAMES = 8
_MAX_EXACT_FRACTION = 1 / 3

type _Info = Mapping[str, Any]


def format_summary(info: _Info) -> str:
    """Describe a dataset in one line that starts with its size, and suggest the archive layout if it would help."""
    content = f"{info['rows']:,} rows, {_format_task(info)}"
    summary = f"{info['path']}: {_format_file_size(info)}; {content} ({info['layout']}); {_format_paper_ratio(info)}."
    return " ".join(filter(None, [summary, _suggest_archive(info)]))


def format_columns(info: _Info) -> str:
    """Describe each source column in one row of a table."""
    rows = tabulate_columns(info["columns"])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def format_info(info: _Info) -> str:
    """Describe any bpformat file, one property per line."""
    if "layout" in info:
        properties = _describe_dataset(info)
    else:
        properties = {name.replace("_", " "): _format_value(value) for name, value in info.items()}
    return "\n".join(f"{name:<10}{text}" for name, text in properties.items())


def format_size(byte_count: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:.3g} TB"


def _describe_dataset(info: _Info) -> dict[str, str]:
    total_size = f"total {_format_file_size(info)}; {8 * info['bytes'] / max(1, info['rows']):,.1f} bits per row"
    component_sizes = [
        f"  {name:<9}{format_size(size):>10}{size / info['bytes']:>8.1%}" for name, size in info["parts"].items()
    ]
    columns = info["columns"]
    properties = {
        "file": f"{info['path']} ({info['layout']})",
        "size": "\n".join([total_size, *component_sizes]),
        "hint": _suggest_archive(info),
        "rows": f"{info['rows']:,}, from {info['features']:,} features",
        "task": _format_task(info),
        "classes": _format_value([format_column_summary(column) for column in columns if "class_counts" in column]),
        "id": _format_value(info["id"]),
        "kept": _format_value(info["kept"]),
        "dropped": _format_value(
            [f"{column['name']} ({column['reason']})" for column in columns if "reason" in column]
        ),
        "forest": f"{info['forest']}: {info['trees']} trees of depth {info['depth']}, {info['code_bits']} bits per row",
        "layers": "; ".join(f"{trees} trees of depth {depth}" for trees, depth in info.get("layers", ())),
        "queries": _format_value(
            {name: info[name] for name in ("predictor", "k", "metric", "weights", "class_weight") if info[name]}
        ),
        "tuning": _format_value(info["tuning"]),
        "metadata": _format_value(info["metadata"]),
        "ratio": _format_paper_ratio(info),
    }
    return {name: text for name, text in properties.items() if text}


def _format_task(info: _Info) -> str:
    return f"{info['task']} of {_format_value(info['targets'])}" if info["task"] else "search only"


def _format_file_size(info: _Info) -> str:
    size, ratio = format_size(info["bytes"]), info["file_ratio"]
    if not ratio:
        return size
    comparison = f"{ratio:.3g}x smaller" if ratio >= 1 else f"{1 / ratio:.3g}x larger"
    return f"{size}, {comparison} than its {format_size(info['source_bytes'])} source"


def _format_paper_ratio(info: _Info) -> str:
    return f"{info['paper_ratio']:.3g}x by the paper's formula"


def _suggest_archive(info: _Info) -> str:
    """Suggest an archive unless exact columns, which may be incompressible, are much of the file."""
    exact_bytes = sum(info["parts"].get(name, 0) for name in ("labels", "ids", "kept"))
    if info["layout"] != "mapped" or exact_bytes > _MAX_EXACT_FRACTION * info["bytes"]:
        return ""
    return "With --layout archive, the file would be much smaller, but read-only and slower to open."


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={item}" for name, item in value.items())
    if isinstance(value, list):
        names = [str(item["name"] if isinstance(item, dict) else item) for item in value]
        return join_values(names, _MAX_DISPLAYED_NAMES)
    return "" if value is None else str(value)
