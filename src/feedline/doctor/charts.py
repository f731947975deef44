"""The page's charts, as SVG. None of the user's text goes into them."""

from __future__ import annotations

import io
from collections.abc import Callable

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from feedline.doctor.results import Row, Timeline
from feedline.reporting.display import format_rate, format_seconds
from feedline.reporting.sizes import format_bytes
from feedline.stats import TRAINER

_WIDTH_INCHES = 9.6
_LIBRARY_COLOURS = {"torch": "#9aa3ad", "feedline": "#1f6feb"}
_STEP, _WAIT, _LOAD = "#2da44e", "#e5604d", "#1f6feb"
_MOST_LANES = 16
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}
_PANELS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("samples_per_second", "Samples a second", format_rate),
    ("first_batch_s", "First batch", format_seconds),
    ("peak_bytes", "Peak memory", format_bytes),
)


def _svg(figure: Figure) -> str:
    out = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(out, format="svg", metadata=no_metadata)
    return "<svg" + out.getvalue().partition("<svg")[2]


@matplotlib.style.context(["default", _STYLE])
def sweep_chart(rows: list[Row]) -> str:
    figure = Figure((_WIDTH_INCHES, 2.5), layout="constrained")
    counts = list(dict.fromkeys(row.num_workers for row in rows))
    panels = figure.subplots(1, len(_PANELS), width_ratios=(1.5, 1, 1))
    for axes, (name, title, words) in zip(panels, _PANELS, strict=True):
        for offset, (library, colour) in zip((-0.2, 0.2), _LIBRARY_COLOURS.items(), strict=True):
            own = [row for row in rows if row.library == library]
            places = [counts.index(row.num_workers) + offset for row in own]
            axes.bar(places, [getattr(row, name) for row in own], 0.38, color=colour)
        axes.set_xticks(range(len(counts)), [str(count) for count in counts])
        axes.set(title=title, xlabel="workers")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _, words=words: words(value)))
    legend = [Patch(color=colour, label=name) for name, colour in _LIBRARY_COLOURS.items()]
    figure.legend(handles=legend, loc="outside upper right", ncols=2)
    return _svg(figure)


@matplotlib.style.context(["default", _STYLE])
def timeline_chart(timeline: Timeline) -> str:
    workers = sorted({span.worker for span in timeline.spans})[: 1 + _MOST_LANES]
    figure = Figure((_WIDTH_INCHES, 0.85 + 0.2 * len(workers)), layout="constrained")
    axes = figure.subplots()
    end = max(span.end for span in timeline.spans)
    axes.broken_barh([(0, end)], (-0.4, 0.8), color=_STEP)
    for lane, worker in enumerate(workers):
        bars = [(s.start, s.end - s.start) for s in timeline.spans if s.worker == worker]
        colour, edge = (_WAIT, 0.0) if worker == TRAINER else (_LOAD, 0.5)
        axes.broken_barh(bars, (lane - 0.4, 0.8), facecolor=colour, edgecolor="w", linewidth=edge)
    names = ["training loop" if worker == TRAINER else f"worker {worker}" for worker in workers]
    axes.set_yticks(range(len(workers)), names)
    axes.set(xlim=(0, end), ylim=(len(workers) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_seconds(value)))
    labels = {"step": _STEP, "waiting for a batch": _WAIT, "loading": _LOAD}
    legend = [Patch(color=colour, label=name) for name, colour in labels.items()]
    figure.legend(handles=legend, loc="outside upper right", ncols=3)
    return _svg(figure)
