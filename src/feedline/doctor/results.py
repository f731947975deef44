"""What a diagnosis found, as plain values. These are the fields of the JSON report."""

from __future__ import annotations

from dataclasses import dataclass

from feedline.stats import Span


@dataclass(frozen=True)
class Finding:
    """One thing to change."""

    #: A name that programs can rely on.
    kind: str
    #: A clause, which the verdict may quote.
    title: str
    evidence: str
    remedy: str
    #: As file:line.
    place: str | None = None
    #: About how many times as fast loading, or the loop if there is a step, could become.
    gain: float | None = None
    #: Whether it spoils the data or ends the run, which ranks above any gain.
    harmful: bool = False


def gain_without(share: float) -> float | None:
    """The gain from shedding this share of the time. No profile can vouch for the last 5%."""
    return 1 / (1 - min(share, 0.95)) if share > 0 else None


@dataclass(frozen=True)
class HotLine:
    """A line of the user's code, and its share of the samples' time."""

    place: str
    source: str
    share: float
    #: The function that most of it is spent in, or "" for the line itself.
    inside: str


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
class Results:
    """The content of a report."""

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
    #: What was examined, and for how long.
    subject: str
    seconds: float
    notes: list[str]
    timelines: list[Timeline]
