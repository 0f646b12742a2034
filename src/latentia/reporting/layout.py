"""Rendering of paragraphs and small tables as text or HTML."""

import html
import textwrap
from dataclasses import dataclass

LINE_WIDTH = 110


@dataclass(frozen=True)
class SummaryTable:
    """A titled table of text whose first row and first column are headings."""

    title: str
    cells: list[list[str]]


type Summary = list[str | SummaryTable]


def format_text(summary: Summary) -> str:
    """Render a summary as wrapped paragraphs and tables with aligned columns.

    Parameters
    ----------
    summary : Summary
        Paragraphs and tables.

    Returns
    -------
    str
        The blocks, separated by blank lines.
    """
    return "\n\n".join(_wrap_lines(block) if isinstance(block, str) else _format_text_table(block) for block in summary)


def format_html(summary: Summary) -> str:
    """Render a summary as an HTML fragment.

    Parameters
    ----------
    summary : Summary
        Paragraphs and tables.

    Returns
    -------
    str
        Markup in which all text is escaped.
    """
    return "\n".join(
        _format_html_paragraph(block) if isinstance(block, str) else _format_html_table(block) for block in summary
    )


def _wrap_lines(paragraph: str) -> str:
    return "\n".join(textwrap.fill(line, LINE_WIDTH, subsequent_indent="  ") for line in paragraph.split("\n"))


def _format_text_table(table: SummaryTable) -> str:
    rows = [row for row in table.cells if any(row)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [table.title] if table.title else []
    for heading, *cells in rows:
        lines.append("  ".join(["", heading.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]))
    return "\n".join(lines)


def _format_html_paragraph(paragraph: str) -> str:
    return f"<p>{'<br>'.join(html.escape(paragraph).splitlines())}</p>"


def _format_html_table(table: SummaryTable) -> str:
    body = _format_html_row(table.cells[0], "th") + "".join(_format_html_row(row, "td") for row in table.cells[1:])
    return f"<table><caption>{html.escape(table.title)}</caption>{body}</table>"


def _format_html_row(row: list[str], tag: str) -> str:
    if not any(row):
        return ""
    heading, *cells = map(html.escape, row)
    return f"<tr><th>{heading}</th>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"
