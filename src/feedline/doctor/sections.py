"""The report's tables and sentences, which the terminal and the page share."""

from __future__ import annotations

from typing import NamedTuple

from feedline.doctor.results import Finding, Results
from feedline.reporting.display import format_rate, format_seconds
from feedline.reporting.sizes import format_bytes


class Section(NamedTuple):
    """A table, under a title and a leading sentence."""

    name: str
    title: str
    lead: str
    #: A heading that begins with ">" stands over figures, which align to the right.
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]


def badge(finding: Finding) -> str:
    if finding.harmful:
        return "fix first"
    return f"up to {finding.gain:.1f}x" if finding.gain and finding.gain >= 1.05 else ""


def footer(report: Results) -> str:
    return f"{report.subject}. Measured in {format_seconds(report.seconds)}."


def _loops(report: Results) -> Section:
    return Section(
        "loops",
        "The loop with your step",
        f"Faster loading can make this loop at most {report.ceiling:.3g} times as fast.",
        ("batches", ">samples/s", ">per batch", ">waiting"),
        [
            (
                f"{loop.role} ({loop.setting})" if loop.setting else loop.role,
                format_rate(loop.samples_per_second),
                format_seconds(loop.batch_s),
                f"{loop.wait_s / loop.batch_s:.0%}",
            )
            for loop in report.loops
        ],
    )


def _sweep(report: Results) -> Section:
    lead = "" if report.loops else "Whether your loop waits depends on its step, which was not run."
    return Section(
        "sweep",
        "Loading alone",
        lead,
        (">workers", "loader", ">samples/s", ">first batch", ">peak memory", ""),
        [
            (
                f"auto ({row.workers})" if row.num_workers == "auto" else str(row.workers),
                row.library,
                format_rate(row.samples_per_second),
                format_seconds(row.first_batch_s),
                format_bytes(row.peak_bytes),
                row.role,
            )
            for row in report.sweep
        ],
    )


def _profile(report: Results) -> Section:
    return Section(
        "profile",
        "Where a sample's time goes",
        f"A sample takes {format_seconds(report.sample_s)}: {1 - report.blocked:.0%} CPU, "
        f"{report.blocked:.0%} waiting (on storage, the network or a lock).",
        (">share", "place", "in", "code"),
        [(f"{line.share:.0%}", line.place, line.inside, line.source) for line in report.hot_lines],
    )


def sections(report: Results) -> list[Section]:
    return [*([_loops(report)] if report.ceiling else []), _sweep(report), _profile(report)]
