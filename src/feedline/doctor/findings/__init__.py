"""From evidence to a ranked list of changes. Each rule is a function that yields its findings."""

from __future__ import annotations

from dataclasses import replace

from feedline.doctor.evidence import Evidence
from feedline.doctor.findings import hazards, loop, samples
from feedline.doctor.results import Finding


def examine(evidence: Evidence) -> list[Finding]:
    """Harm comes first, then the largest gain."""
    rules = (*hazards.RULES, *samples.RULES, *loop.RULES)
    found = [finding for rule in rules for finding in rule(evidence)]
    if all(finding.harmful for finding in found):
        found += loop.costly_samples(evidence)
    # Ranked before the gains are capped, which would make a minor cause tie with the main one.
    found.sort(key=lambda finding: (not finding.harmful, -(finding.gain or 0)))
    if (ceiling := evidence.ceiling) is None:
        return found
    return [
        replace(f, gain=min(f.gain, ceiling) if f.gain and not evidence.step_bound else None)
        for f in found
    ]
