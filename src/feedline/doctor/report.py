"""What a diagnosis found, as plain values. `text` and `page` present it."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from feedline.doctor.evidence import NOTICEABLE, Evidence
from feedline.doctor.findings import Finding
from feedline.doctor.hot_lines import HotLine
from feedline.doctor.stopwatch import Timing
from feedline.doctor.subject import Setting
from feedline.reporting.display import counted, format_rate
from feedline.stats import TRAINER, Span
from feedline.tuning.monitor import cores_per_rank

_HOT_LINES_SHOWN = 6
_FAINTEST_LINE = 0.02
_TIMELINE_BATCHES = 40
_CROWDED = 0.15


@dataclass(frozen=True)
class Row:
    """Loading alone, with one setting."""

    library: str
    num_workers: int | str
    #: For "auto", the tuner's choice.
    workers: int
    samples_per_second: float
    first_batch_s: float
    peak_bytes: int
    #: "yours", "suggested" or "".
    role: str


@dataclass(frozen=True)
class Loop:
    """The loop with its step. Times are for one batch."""

    #: "preloaded", "yours" or "suggested".
    role: str
    setting: str
    batch_s: float
    wait_s: float
    samples_per_second: float


@dataclass(frozen=True)
class Timeline:
    title: str
    #: Worker -1 is the training loop, whose spans are its waits.
    spans: list[Span]


@dataclass(frozen=True, repr=False)
class Report:
    verdict: str
    findings: list[Finding]
    #: The line of code to use.
    code: str | None
    loops: list[Loop]
    #: The most that faster loading can gain, as a ratio. None without a step.
    ceiling: float | None
    sweep: list[Row]
    sample_s: float
    #: The share of a sample's time that is waiting, not CPU.
    blocked: float
    hot_lines: list[HotLine]
    subject: str
    seconds: float
    notes: list[str] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)

    def __repr__(self) -> str:
        return str(self.__rich__())

    def __rich__(self) -> Any:
        from feedline.doctor.text import as_text

        return as_text(self)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)

    def to_html(self) -> str:
        from feedline.doctor.page import as_page  # Plotting takes long to import.

        return as_page(self)


def _code(evidence: Evidence) -> str | None:
    setting = evidence.suggestion
    if setting is None:
        return None
    loader = "torch.utils.data" if setting.library == "torch" else "feedline"
    size = evidence.subject.batching.get("batch_size")
    arguments = ["dataset", *([f"batch_size={size}"] if size else [])]
    arguments.append(f"num_workers={json.dumps(setting.workers)}")
    unchanged = "  # As it is now." if setting == evidence.subject.setting else ""
    return f"loader = {loader}.DataLoader({', '.join(arguments)}, ...){unchanged}"


def _verdict(evidence: Evidence, findings: list[Finding]) -> str:
    if findings and findings[0].harmful:
        return f"Before any tuning, fix this: {findings[0].title}."
    if evidence.step_bound:
        return "Your loop does not wait for data: the step is the bottleneck."
    if (ceiling := evidence.ceiling) is not None:
        if not findings:
            return "Your loop was slower than on preloaded batches, though loading costs little."
        return (
            f"Loading takes {1 - 1 / ceiling:.0%} of your loop's time, so the loop could be up to "
            f"{ceiling:.1f} times as fast: {findings[0].title}."
        )
    if evidence.own is None:
        return "Your setting could not be timed."
    speed = f"Your loader gives {format_rate(evidence.own.samples_per_second)} samples a second"
    if findings:
        return f"{speed}, and {findings[0].title}."
    gain = evidence.gain(evidence.suggestion) if evidence.suggestion else None
    if gain and gain > NOTICEABLE:
        return f"{speed} and shows no fault, though the line below was {gain:.1f} times as fast."
    return f"{speed} and shows no fault."


def _timeline(title: str, timing: Timing) -> Timeline:
    waits = [span for span in timing.spans if span.worker == TRAINER][:_TIMELINE_BATCHES]
    end = waits[-1].end
    tasks = [span for span in timing.spans if span.worker != TRAINER and span.start < end]
    return Timeline(title, [*waits, *(span._replace(end=min(span.end, end)) for span in tasks)])


def _warnings(evidence: Evidence) -> list[str]:
    """Of what more workers would bring about."""
    twins = evidence.twins
    if not evidence.is_safe(evidence.subject.setting):
        return []
    if twins.repeated_stream:
        return ["Each worker would yield the whole stream, so no more than one was tried."]
    if twins.repeated_generators and not evidence.subject.options.seeded:
        names = " and ".join(twins.repeated_generators)
        return [f"Workers would all draw the same numbers from {names}, unless each reseeds it."]
    return []


def _caveats(evidence: Evidence) -> Iterator[str]:
    tuned = evidence.suggestion == Setting("feedline", "auto")
    if tuned and not evidence.subject.options.seeded:
        yield '"auto" selects seeded mode, whose order and random draws differ from torch\'s.'
    if not evidence.survey.exact_lines:
        yield (
            "py-spy is missing or may not attach here, so an operator's time may show on the line "
            "after it."
        )
    fastest_s = min((loop.batch_s for loop in evidence.loops.values()), default=math.inf)
    beats_preloaded = evidence.preloaded and evidence.preloaded.batch_s > NOTICEABLE * fastest_s
    if evidence.survey.crowded > _CROWDED or beats_preloaded:
        yield "Other programs seem to be using the cores, so these figures are noisy. Run it again."


def report_on(evidence: Evidence, findings: list[Finding], seconds: float) -> Report:
    survey, own = evidence.survey, evidence.subject.setting

    def role(setting: Setting) -> str:
        return "yours" if setting == own else "suggested" if setting == evidence.suggestion else ""

    def order(setting: Setting) -> tuple[float, bool]:
        count = math.inf if setting.workers == "auto" else setting.workers
        return count, setting.library == "feedline"

    sweep = [
        Row(
            setting.library,
            setting.workers,
            (trial := evidence.trials[setting]).workers,
            trial.samples_per_second,
            trial.timing.first_batch_s,
            trial.peak_bytes,
            role(setting),
        )
        for setting in sorted(evidence.trials, key=order)
    ]
    timed = [(role(s), str(s), timing) for s, timing in evidence.loops.items() if role(s)]
    timelines = [_timeline(f"{name}: {setting}", timing) for name, setting, timing in timed]
    if not timed and evidence.own:
        timelines = [_timeline(f"yours, without a step: {own}", evidence.own.timing)]
    if evidence.preloaded:
        timed.insert(0, ("preloaded", "", evidence.preloaded))
    loops = [
        Loop(name, setting, t.batch_s, t.wait_s, survey.batch_size / t.batch_s)
        for name, setting, t in timed
    ]
    length = "" if survey.length is None else f" of {counted(survey.length, 'sample')}"
    return Report(
        verdict=_verdict(evidence, findings),
        findings=findings,
        code=_code(evidence),
        loops=loops,
        ceiling=evidence.ceiling,
        sweep=sweep,
        sample_s=survey.mean_s,
        blocked=survey.blocked,
        hot_lines=[h for h in survey.hot_lines[:_HOT_LINES_SHOWN] if h.share >= _FAINTEST_LINE],
        subject=f"{survey.dataset}{length}, in batches of {survey.batch_size:.4g}; {own}; "
        f"{counted(cores_per_rank(), 'core')}",
        seconds=seconds,
        notes=[*_warnings(evidence), *evidence.notes, *_caveats(evidence)],
        timelines=timelines,
    )
