"""The text and HTML representations of a dataset."""

from html import escape

from bpformat.typing import ColumnInfo, DatasetInfo, Record

_MAX_DISPLAYED_COLUMNS = 50
_MAX_DISPLAYED_VALUES = 3


def format_task(description: Record) -> str:
    """Name the task and its targets."""
    if not description["task"]:
        return "search only"
    names = [repr(field[0]) for field in description["targets"]]
    return f"{description['task']} of {join_values(names)}"


def format_column_summary(column: ColumnInfo) -> str:
    """Summarize a column's distribution, or the reason why it was left out, in one line."""
    phrases = [column["reason"]] if "reason" in column else []
    if quantiles := column.get("quantiles"):
        values = (quantiles[0], quantiles[len(quantiles) // 2], quantiles[-1])
        low, median, high = (f"{value:g}" if isinstance(value, float) else value for value in values)
        phrases.append(f"about {low} to {high}, median {median}")
    if pairs := sorted(column.get("class_counts", ()), key=lambda pair: -pair[1]):
        phrases.append(join_values([f"{value}: {count:,}" for value, count in pairs]))
    if pairs := sorted(column.get("category_counts", ()), key=lambda pair: -pair[1]):
        phrases.append(join_values([f"{value} {count / column['sample_rows']:.0%}" for value, count in pairs]))
    if missing_rate := column.get("missing_rate"):
        phrases.append(f"{missing_rate:.1%} missing")
    return "; ".join(phrases)


def tabulate_columns(columns: list[ColumnInfo]) -> list[tuple[str, ...]]:
    """Return a header row, and the cells of each column."""
    rows: list[tuple[str, ...]] = [("column", "dtype", "role", "stored", "summary")]
    for column in columns:
        storage = "exact" if column["lossless"] else "no" if column["role"] == "dropped" else "lossy"
        rows.append((str(column["name"]), column["dtype"], column["role"], storage, format_column_summary(column)))
    return rows


def format_html(title: str, info: DatasetInfo) -> str:
    """Return an HTML summary. Every name and value comes from the file, so all text is escaped."""
    header, *rows = tabulate_columns(info["columns"][:_MAX_DISPLAYED_COLUMNS])
    omitted_count = len(info["columns"]) - len(rows)

    def format_row(cells: tuple[str, ...], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align: left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    return (
        f"<div><p><code>{escape(title)}</code>, {info['bytes']:,} bytes</p>"
        f"<table><thead>{format_row(header, 'th')}</thead>"
        f"<tbody>{''.join(format_row(row, 'td') for row in rows)}</tbody></table>"
        + (f"<p>and {omitted_count:,} more columns</p>" if omitted_count else "")
        + "</div>"
    )


def join_values(texts: list[str], max_count: int = _MAX_DISPLAYED_VALUES) -> str:
    omitted_count = len(texts) - max_count
    return ", ".join(texts[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
