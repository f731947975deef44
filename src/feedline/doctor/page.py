"""The report as one HTML page that needs nothing else."""

from __future__ import annotations

import jinja2

from feedline.doctor import charts, sections
from feedline.doctor.results import Results
from feedline.reporting.display import printable


def _shown(value: object) -> object:
    return printable(value) if type(value) is str else value


def as_page(report: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        report=report,
        sections=sections.sections(report),
        badge=sections.badge,
        footer=sections.footer(report),
        sweep_chart=charts.sweep_chart(report.sweep) if report.sweep else "",
        timelines=[(one.title, charts.timeline_chart(one)) for one in report.timelines],
    )
