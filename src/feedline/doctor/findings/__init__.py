"""From evidence to a ranked list of changes. Each rule is a function that yields its findings."""

from __future__ import annotations

import dataclasses

from feedline.doctor.evidence import Evidence
from feedline.doctor.findings import hazards, loop, samples
from feedline.doctor.findings.finding import Finding

__all__ = ["Finding", "examine"]


def examine(evidence: Evidence) -> list[Finding]:
    """Harm comes first, then the largest gain."""
    rules = (*hazards.RULES, *samples.RULES, *loop.RULES)
    found = [finding for rule in rules for finding in rule(evidence)]
    if all(finding.harmful for finding in found):
        found += loop.unexplained_wait(evidence)
    # Ranked before the gains are capped, which would make a minor cause tie with the main one.
    found.sort(key=lambda finding: (not finding.harmful, -(finding.gain or 0)))
    if (ceiling := evidence.ceiling) is None:
        return found
    return [
        dataclasses.replace(f, gain=None if evidence.step_bound else min(f.gain, ceiling))
        if f.gain
        else f
        for f in found
    ]
