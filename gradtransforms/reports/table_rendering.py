"""Renders a table as text or as HTML."""

import html
from typing import NamedTuple

from gradtransforms.study.formatting import format_value


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_optimizer_name(name: str) -> str:
    """Return an optimizer's name for display. A lambda is named as a built optimizer is."""
    return format_value(name).replace("<lambda>", "optimizer")


class TextTable(NamedTuple):
    caption: str
    rows: list[list[str]]
    """The header, then the body."""
    notes: list[str]

    def render_text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows)]
        lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in self.rows]
        return "\n".join([self.caption, *lines, *self.notes])

    def render_html(self) -> str:
        def wrap_in_tags(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        header, *rows = self.rows
        body = "".join(f"<tr>{wrap_in_tags('td', row)}</tr>" for row in rows)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{wrap_in_tags("p", [self.caption])}'
            f"<table><thead><tr>{wrap_in_tags('th', header)}</tr></thead>"
            f"<tbody>{body}</tbody></table>{wrap_in_tags('p', self.notes)}</div>"
        )
