"""One thing to change."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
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
    """From shedding this share of the time. A profile cannot vouch for the last few percent."""
    return 1 / (1 - min(share, 0.95)) if share > 0 else None
