"""Draws the verdict from the evidence, and assembles the report."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator

from rich.text import Text

from feedline.doctor.evidence import NOTICEABLE, Evidence
from feedline.doctor.findings import examine
from feedline.doctor.loader_spec import Setting
from feedline.doctor.results import Finding, Loop, Results, Row, Timeline
from feedline.doctor.stopwatch import Timing
from feedline.doctor.text import as_text
from feedline.reporting.display import counted, format_rate
from feedline.stats import TRAINER
from feedline.system.ranks import cores_per_rank

_HOT_LINES_SHOWN = 6
_FAINTEST_LINE = 0.02
_TIMELINE_BATCHES = 40
_CROWDED = 0.15


class Report(Results):
    """What `diagnose` returns: the results, which it can show as text, as JSON or as a page."""

    def __repr__(self) -> str:
        return str(as_text(self))

    def __rich__(self) -> Text:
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
    size = evidence.spec.batching.get("batch_size")
    arguments = (
        f"batch_size={size}, " if size else ""
    ) + f"num_workers={json.dumps(setting.workers)}"
    unchanged = "  # As it is now." if setting == evidence.spec.setting else ""
    return f"loader = {loader}.DataLoader(dataset, {arguments}, ...){unchanged}"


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
    if (own := evidence.own_trial) is None:
        return "Your setting could not be timed."
    speed = f"Your loader gives {format_rate(evidence.rate(own.timing))} samples a second"
    if findings:
        return f"{speed}, and {findings[0].title}."
    if (gain := evidence.gain(evidence.suggestion) or 0) > NOTICEABLE:
        return f"{speed} and shows no fault, though the line below was {gain:.1f} times as fast."
    return f"{speed} and shows no fault."


def _timeline(title: str, timing: Timing) -> Timeline:
    waits = [span for span in timing.spans if span.worker == TRAINER][:_TIMELINE_BATCHES]
    end = waits[-1].end
    tasks = [span for span in timing.spans if span.worker != TRAINER and span.start < end]
    return Timeline(title, [*waits, *(span._replace(end=min(span.end, end)) for span in tasks)])


def _notes(evidence: Evidence) -> Iterator[str]:
    own = evidence.spec.setting
    if evidence.is_safe(own):  # Then no finding tells what more workers would bring about.
        repeats = evidence.repeats_with(Setting(own.library, 2))
        if repeats.stream:
            yield f"Each of {own.library}'s workers would yield the whole stream, so keep to one."
        elif names := " and ".join(repeats.generators):
            yield f"Workers would all draw the same numbers from {names}, unless each reseeds it."
    yield from evidence.notes
    if evidence.suggestion == Setting("feedline", "auto") and not evidence.spec.seeded:
        yield '"auto" selects seeded mode, whose order and random draws differ from torch\'s.'
    if not evidence.profile.exact_lines:
        yield (
            "py-spy is missing or may not attach here, so an operator's time may show on the line "
            "after it."
        )
    fastest_s = min((loop.batch_s for loop in evidence.loops.values()), default=math.inf)
    beats_preloaded = evidence.preloaded and evidence.preloaded.batch_s > NOTICEABLE * fastest_s
    if evidence.profile.crowded > _CROWDED or beats_preloaded:
        yield "Other programs seem to be using the cores, so these figures are noisy. Run it again."


def report_on(evidence: Evidence, seconds: float) -> Report:
    profile, own, findings = evidence.profile, evidence.spec.setting, examine(evidence)
    roles = {evidence.suggestion: "suggested", own: "yours"}
    sweep = [
        Row(
            setting.library,
            setting.workers,
            trial.workers,
            evidence.rate(trial.timing),
            trial.timing.first_batch_s,
            trial.peak_bytes,
            roles.get(setting, ""),
        )
        for setting, trial in evidence.trials.items()
    ]
    sweep.sort(key=lambda row: (row.num_workers == "auto", row.workers, row.library != "torch"))
    timed = [(roles[s], str(s), timing) for s, timing in evidence.loops.items() if s in roles]
    timelines = [_timeline(f"{role}: {setting}", timing) for role, setting, timing in timed]
    if timed and evidence.preloaded:
        timed.insert(0, ("preloaded", "", evidence.preloaded))
    elif evidence.own_trial:
        timelines = [_timeline(f"yours, without a step: {own}", evidence.own_trial.timing)]
    length = "" if profile.length is None else f" of {counted(profile.length, 'sample')}"
    return Report(
        verdict=_verdict(evidence, findings),
        findings=findings,
        code=_code(evidence),
        loops=[Loop(role, name, t.batch_s, t.wait_s, evidence.rate(t)) for role, name, t in timed],
        ceiling=evidence.ceiling,
        sweep=sweep,
        sample_s=profile.mean_s,
        blocked=profile.blocked,
        hot_lines=[h for h in profile.hot_lines[:_HOT_LINES_SHOWN] if h.share >= _FAINTEST_LINE],
        subject=f"{type(evidence.spec.dataset).__name__}{length}, in batches of "
        f"{profile.batch_size:.4g}; {own}; {counted(cores_per_rank(), 'core')}",
        seconds=seconds,
        notes=list(_notes(evidence)),
        timelines=timelines,
    )
