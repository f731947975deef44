"""The report for a terminal. Without its styles, it is the plain report."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from rich.cells import cell_len
from rich.text import Text

from feedline.doctor.results import Results
from feedline.doctor.sections import Section, badge, footer, sections
from feedline.reporting.display import printable

_WIDTH = 96
_ROLE_STYLES = {"yours": "yellow", "suggested": "green"}


def _line(text: str = "", style: str = "") -> Text:
    return Text(printable(text), style)  # Unlike a string, a `Text` is never read as markup.


def _paragraph(text: str, indent: str, style: str = "") -> Iterator[Text]:
    wrapper = textwrap.TextWrapper(_WIDTH, indent, indent, break_long_words=False)
    wrapper.break_on_hyphens = False
    return (_line(line, style) for line in wrapper.wrap(printable(text)))


def _table(section: Section) -> Iterator[Text]:
    headings = tuple(heading.lstrip(">") for heading in section.headings)
    rows = [tuple(map(printable, row)) for row in (headings, *section.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        cells = []
        for cell, width, heading in zip(row, widths, section.headings, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if heading.startswith(">") else cell + padding)
        style = _ROLE_STYLES.get(row[-1], "") if number else "dim"
        yield _line(f"  {'  '.join(cells)}".rstrip(), style)


def _lines(report: Results) -> Iterator[Text]:
    """Whatever may hold a file:line goes on one line, however long."""
    yield _line(report.verdict, "bold")
    if report.findings:
        yield from (_line(), _line("Changes to make", "bold cyan"))
    for number, finding in enumerate(report.findings, 1):
        title = _line(f"  {number}. {finding.title[0].upper()}{finding.title[1:]}", "bold")
        if label := badge(finding):
            title.append(f"  ({label})", "red" if finding.harmful else "green")
        yield title
        if finding.place:
            yield _line(f"     {finding.place}", "magenta")
        yield from _paragraph(finding.evidence, " " * 5)
        yield from _paragraph(finding.remedy, " " * 5, "green")
    if report.code:
        yield from (_line(), _line("The line to use", "bold cyan"), _line(f"  {report.code}"))
    for section in sections(report):
        yield from (_line(), _line(section.title, "bold cyan"))
        yield from _paragraph(section.lead, "  ")
        yield from _table(section) if section.rows else ()
    yield _line()
    yield from (_line(note, "dim") for note in (*report.notes, footer(report)))


def as_text(report: Results) -> Text:
    return Text("\n", no_wrap=True, overflow="ignore").join(_lines(report))
