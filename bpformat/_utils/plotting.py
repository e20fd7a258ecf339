"""matplotlib helpers that write figures as PDF pages or as numbered images, without pyplot's global state."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from bpformat._utils.atomic_write import atomic_write
from bpformat._utils.optional import import_extra
from bpformat._utils.storage import Location, to_location
from bpformat.errors import InputError
from bpformat.typing import StrPath

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PRIMARY_COLOR, FILL_COLOR, MUTED_COLOR, ACCENT_COLOR = "#2b5d8a", "#e8f0f8", "#808080", "#e08a1e"

# Omitting the date makes the files reproducible.
_METADATA_BY_SUFFIX: dict[str, dict[str, None]] = {".pdf": {"CreationDate": None}, ".png": {}, ".svg": {"Date": None}}


def create_figure(width: float, height: float, layout: str | None = None) -> "Figure":
    """Create a figure with a size in inches."""
    return import_extra("matplotlib.figure", "plot").Figure(figsize=(width, height), layout=layout)


def draw_text(axes: "Axes", x: float, y: float, text: str, **properties: Any) -> None:
    """Draw vertically centered text, without interpreting `$` as math markup."""
    axes.text(x, y, text, va="center", parse_math=False, **properties)


def truncate_text(text: object, max_length: int = 24) -> str:
    """Collapse whitespace, and end the text with an ellipsis if it exceeds `max_length` characters."""
    line = " ".join(str(text).split())
    return line if len(line) <= max_length else line[: max_length - 1] + "\N{HORIZONTAL ELLIPSIS}"


def save_figures(figures: "Sequence[Figure]", path: StrPath, overwrite: bool) -> list[Location]:
    """Write one PDF, or `name.png` for the first figure and `name-1.png`, `name-2.png`, ... for the others."""
    path = to_location(path)
    suffix = path.suffix.lower()
    if suffix not in _METADATA_BY_SUFFIX:
        raise InputError(f"The plot must be written to a .pdf, .png or .svg file, got {path.name!r}.")
    metadata = _METADATA_BY_SUFFIX[suffix]
    if suffix == ".pdf":
        backend = import_extra("matplotlib.backends.backend_pdf", "plot")
        with atomic_write(path, overwrite=overwrite) as file, backend.PdfPages(file, metadata=metadata) as pdf:
            for figure in figures:
                pdf.savefig(figure)
        return [path]
    paths = [path.with_stem(f"{path.stem}-{page}") if page else path for page in range(len(figures))]
    with ExitStack() as stack, import_extra("matplotlib", "plot").rc_context({"svg.hashsalt": "bpformat"}):
        files = [stack.enter_context(atomic_write(page_path, overwrite=overwrite)) for page_path in paths]
        for figure, file in zip(figures, files, strict=True):
            figure.savefig(file, format=suffix[1:], dpi=120, metadata=metadata)
    return paths
