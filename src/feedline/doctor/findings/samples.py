"""What makes single samples slow."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from feedline.doctor.evidence import NOTICEABLE, Evidence
from feedline.doctor.findings.finding import Finding, gain_without
from feedline.doctor.survey import Survey
from feedline.doctor.watchers import Call
from feedline.reporting.display import counted, format_seconds

_NEARLY_EVERY = 0.8
_MANY_ROWS = 8
# h5py's own cost for a read from its chunk cache is well below this.
_CACHED_READ_S = 150e-6
_CACHED_BYTES_PER_S = 1e9
_HUGE_PIXELS = 1_000_000
_WASTED_PIXELS = 8
_SLOW_STORAGE_S = 0.0005
_OUTLIERS_NAMED = 5


def _habit(survey: Survey, kind: str, share: float = _NEARLY_EVERY) -> list[Call]:
    """The calls of this kind, if so large a share of the samples makes one."""
    calls = [call for call in survey.calls if call.kind == kind]
    usual = len({call.sample for call in calls}) >= max(2, share * survey.watched_samples)
    return calls if usual else []


def _place(calls: list[Call]) -> str | None:
    place = Counter(call.place for call in calls).most_common(1)[0][0]
    return None if place is None else str(place)


def _gain(survey: Survey, calls: list[Call]) -> float | None:
    lines = {str(call.place) for call in calls}
    return gain_without(sum(line.share for line in survey.hot_lines if line.place in lines))


def listing(evidence: Evidence) -> Iterator[Finding]:
    survey = evidence.survey
    remedy = "List the files once, in __init__, and keep the sorted list."
    if calls := _habit(survey, "listing"):
        yield Finding(
            "listing-in-getitem",
            "a folder is listed for every sample",
            f"Each sample calls glob, listdir or the like. The first listed {calls[0].detail!r}.",
            remedy,
            _place(calls),
            _gain(survey, calls),
        )
    if call := survey.length_listing:
        yield Finding(
            "listing-in-len",
            "a folder is listed in every __len__",
            f"Samplers and progress bars call len() freely, and each call lists {call.detail!r}.",
            remedy,
            _place([call]),
        )


def hdf5_reopened(evidence: Evidence) -> Iterator[Finding]:
    survey = evidence.survey
    calls = _habit(survey, "hdf5 open")
    paths = Counter(call.detail for call in calls)
    # With a file for each sample, a path comes again only in another epoch.
    if calls and len(paths) < min(len(calls), survey.length or len(calls)):
        yield Finding(
            "hdf5-reopened",
            "an HDF5 file is opened for every sample",
            f"{counted(survey.watched_samples, 'sample')} made {counted(len(calls), 'opening')} "
            f"of {counted(len(paths), 'file')}, such as {calls[0].detail}, and each opening "
            "parses the file's index again and starts with an empty chunk cache.",
            "Use feedline.HDF5Dataset(files, fields), or open the file at the first __getitem__ "
            "in each worker and keep it.",
            _place(calls),
            _gain(survey, calls),
        )


def hdf5_chunks(evidence: Evidence) -> Iterator[Finding]:
    survey = evidence.survey
    by_name = defaultdict(list)
    for call in _habit(survey, "hdf5 read"):
        by_name[call.detail.name].append(call)
    wasteful = [
        calls
        for calls in by_name.values()
        if (read := calls[0].detail).chunks[0] >= _MANY_ROWS * read.rows
        and statistics.median(call.seconds for call in calls)
        > _CACHED_READ_S + read.bytes / _CACHED_BYTES_PER_S
    ]
    if wasteful:
        calls = max(wasteful, key=lambda calls: sum(call.seconds for call in calls))
        read = calls[0].detail
        yield Finding(
            "hdf5-chunks",
            "HDF5 chunks span many rows",
            f"{read.name} has chunks of {read.chunks}, so reading {counted(read.rows, 'row')} "
            f"reads and decodes {read.chunks[0]:,}, which takes "
            f"{format_seconds(statistics.median(call.seconds for call in calls))}.",
            "Use feedline.HDF5Dataset, which decodes each chunk once (inside feedline.Windows for "
            "slices, and with feedline.BlockShuffleSampler if the data exceeds memory), or write "
            f"the file with chunks={(1, *read.chunks[1:])}.",
            _place(calls),
            _gain(survey, calls),
        )


def huge_pictures(evidence: Evidence) -> Iterator[Finding]:
    survey = evidence.survey
    calls = [call for call in survey.calls if call.kind == "decode"]
    decoded = sum(call.detail for call in calls) / max(1, survey.watched_samples)
    if decoded > max(_HUGE_PIXELS, _WASTED_PIXELS * survey.sample_pixels) and survey.sample_pixels:
        yield Finding(
            "huge-pictures",
            "huge pictures are decoded for a small output",
            f"A sample decodes {decoded / 1e6:.3g} megapixels, "
            f"{decoded / survey.sample_pixels:,.0f} times what it keeps.",
            "Use feedline.ImageFolder or feedline.ImageDataset, which decode a JPEG at a reduced "
            "scale and can keep the result (cache=True), or store smaller copies.",
            _place(calls),
            _gain(survey, calls),
        )


def _hottest(survey: Survey) -> str | None:
    return survey.hot_lines[0].place if survey.hot_lines else None


def slow_storage(evidence: Evidence) -> Iterator[Finding]:
    survey, own = evidence.survey, evidence.own
    if evidence.step_bound or survey.median_blocked_s < max(_SLOW_STORAGE_S, survey.median_s / 2):
        return
    fastest = max((trial.samples_per_second for trial in evidence.trials.values()), default=0)
    gain = fastest / own.samples_per_second if own else 0
    overlap = "More workers overlap the waits"
    if not evidence.subject.is_stream:
        overlap = 'Overlap the waits with num_workers="auto", or threads=8 if that is safe'
    yield Finding(
        "slow-storage",
        "samples wait for storage",
        f"A typical sample takes {format_seconds(survey.median_s)}, and for "
        f"{format_seconds(survey.median_blocked_s)} of that it is blocked: on a disk, the "
        "network, a lock or a sleep.",
        f"{overlap}. Or copy the data to a local disk, or keep it with feedline.Cached.",
        _hottest(survey),
        gain if gain > NOTICEABLE else None,
    )


def slow_samples(evidence: Evidence) -> Iterator[Finding]:
    survey, slow = evidence.survey, evidence.survey.outliers
    share = sum(seconds for _, seconds in slow) / max(survey.mean_s * survey.samples, 1e-9)
    if evidence.step_bound or share < 0.25 or len(slow) > max(1, survey.samples / 8):
        return
    noun = "place" if evidence.subject.is_stream else "index"
    worst = list(dict(reversed(slow)).items())
    worst.sort(key=lambda item: -item[1])
    named = [f"{noun} {key} ({format_seconds(seconds)})" for key, seconds in worst]
    yield Finding(
        "slow-samples",
        "a few samples are very slow",
        f"{len(slow):,} of {counted(survey.samples, 'sample')} took {share:.0%} of the time, where "
        f"the median is {format_seconds(survey.median_s)}: {', '.join(named[:_OUTLIERS_NAMED])}.",
        'Shrink, cache or drop those samples. Meanwhile num_workers="auto", a larger '
        "prefetch_factor or in_order=False keeps one of them from holding up the rest.",
        _hottest(survey),
        gain_without(share),
    )


RULES = (listing, hdf5_reopened, hdf5_chunks, huge_pictures, slow_storage, slow_samples)
