"""Formatting rows as a Markdown table."""

COLUMNS = ["Work", "Ours", "Peer", "Peer's time", "Ratio", "Target", "Note"]


def format_cells(cells):
    return f"| {' | '.join(map(str, cells))} |"


def format_header(title):
    return f"\n## {title}\n\n{format_cells(COLUMNS)}\n{format_cells(['---'] * len(COLUMNS))}"


def format_row(row):
    ratio = "" if row.ratio is None else f"{row.ratio:.2f}x"
    target = "" if row.target is None else f"{row.target:g}x"
    if ratio and target and row.ratio < row.target:
        target += ", missed"
    return format_cells(
        [row.work, row.ours or "", row.peer, row.theirs or "", ratio, target, row.note]
    )
