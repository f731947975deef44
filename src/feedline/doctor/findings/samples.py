"""What makes single samples slow."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator

from feedline.doctor.call_log import Call
from feedline.doctor.evidence import NOTICEABLE, Evidence
from feedline.doctor.results import Finding, gain_without
from feedline.doctor.sample_profile import SampleProfile
from feedline.reporting.display import counted, format_seconds

_NEARLY_EVERY = 0.8
_MANY_ROWS = 8
# h5py's own cost for a read from its chunk cache is well below this.
_CACHED_READ_S = 150e-6
_CACHED_BYTES_PER_S = 1e9
_HUGE_PIXELS = 1_000_000
_WASTED_PIXELS = 8
_SLOW_STORAGE_S = 0.0005
_OUTLIER_TIMES_MEDIAN = 10
_SHORTEST_OUTLIER_S = 0.01
_OUTLIERS_NAMED = 5
# So few pauses, of so little time in all, may be garbage collections and not the samples' own.
_CHANCE_PAUSES, _CHANCE_PAUSES_S = 2, 0.2


def _usual_calls(profile: SampleProfile, kind: str) -> list[Call]:
    """The calls of this kind, if nearly every sample makes one."""
    calls = [call for call in profile.calls if call.kind == kind]
    usual = len({call.sample for call in calls}) >= max(2, _NEARLY_EVERY * profile.profiled)
    return calls if usual else []


def _place_and_gain(profile: SampleProfile, kind: str) -> tuple[str | None, float | None]:
    """The line that spends most on calls of this kind, and the gain if all of them were free."""
    lines = profile.calling_lines.get(kind, [])
    return lines[0].place if lines else None, gain_without(sum(line.share for line in lines))


def listing(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    remedy = "List the files once, in __init__, and keep the sorted list."
    if calls := _usual_calls(profile, "listing"):
        yield Finding(
            "listing-in-getitem",
            "a folder is listed for every sample",
            f"Each sample calls glob, listdir or the like. The first listed {calls[0].detail!r}.",
            remedy,
            *_place_and_gain(profile, "listing"),
        )
    if profile.length_listing:
        folder, place = profile.length_listing
        yield Finding(
            "listing-in-len",
            "a folder is listed in every __len__",
            f"Samplers and progress bars call len() freely, and each call lists {folder!r}.",
            remedy,
            place,
        )


def hdf5_reopened(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    calls = _usual_calls(profile, "hdf5 open")
    paths = {call.detail for call in calls}
    # With a file for each sample, a path comes again only in another epoch.
    if calls and len(paths) < min(len(calls), profile.length or len(calls)):
        yield Finding(
            "hdf5-reopened",
            "an HDF5 file is opened for every sample",
            f"{counted(profile.profiled, 'sample')} made {counted(len(calls), 'opening')} "
            f"of {counted(len(paths), 'file')}, such as {calls[0].detail}, and each opening "
            "parses the file's index again and starts with an empty chunk cache.",
            "Use feedline.HDF5Dataset(files, fields), or open the file at the first __getitem__ "
            "in each worker and keep it.",
            *_place_and_gain(profile, "hdf5 open"),
        )


def hdf5_chunks(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    by_name = defaultdict(list)
    for call in _usual_calls(profile, "hdf5 read"):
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
            *_place_and_gain(profile, "hdf5 read"),
        )


def huge_pictures(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    pixels = sum(call.detail for call in profile.calls if call.kind == "decode")
    decoded = pixels / max(1, profile.profiled)
    if (
        decoded > max(_HUGE_PIXELS, _WASTED_PIXELS * profile.sample_pixels)
        and profile.sample_pixels
    ):
        yield Finding(
            "huge-pictures",
            "huge pictures are decoded for a small output",
            f"A sample decodes {decoded / 1e6:.3g} megapixels, "
            f"{decoded / profile.sample_pixels:,.0f} times what it keeps.",
            "Use feedline.ImageFolder or feedline.ImageDataset, which decode a JPEG at a reduced "
            "scale and can keep the result (cache=True), or store smaller copies.",
            *_place_and_gain(profile, "decode"),
        )


def slow_storage(evidence: Evidence) -> Iterator[Finding]:
    profile, own = evidence.profile, evidence.own_trial
    blocked_s = statistics.median(time.seconds - time.cpu_s for time in profile.times)
    if evidence.step_bound or blocked_s < max(_SLOW_STORAGE_S, profile.median_s / 2):
        return
    gain = (
        own.timing.batch_s / min(t.timing.batch_s for t in evidence.trials.values()) if own else 0
    )
    overlap = "More workers overlap the waits"
    if not evidence.spec.is_stream:
        overlap = 'Overlap the waits with num_workers="auto", or threads=8 if that is safe'
    yield Finding(
        "slow-storage",
        "samples wait for storage",
        f"A typical sample takes {format_seconds(profile.median_s)}, and for "
        f"{format_seconds(blocked_s)} of that it is blocked: on a disk, the "
        "network, a lock or a sleep.",
        f"{overlap}. Or copy the data to a local disk, or keep it with feedline.Cached.",
        profile.hottest_place,
        gain if gain > NOTICEABLE else None,
    )


def slow_samples(evidence: Evidence) -> Iterator[Finding]:
    profile, count = evidence.profile, len(evidence.profile.times)
    floor_s = max(_OUTLIER_TIMES_MEDIAN * profile.median_s, _SHORTEST_OUTLIER_S)
    slow = sorted((time for time in profile.times if time.seconds > floor_s), reverse=True)
    slow_s = sum(time.seconds for time in slow)
    if len(slow) <= _CHANCE_PAUSES and slow_s < _CHANCE_PAUSES_S:
        return
    share = slow_s / (profile.mean_s * count)
    if evidence.step_bound or share < 0.25 or len(slow) > max(1, count / 8):
        return
    noun = "place" if evidence.spec.is_stream else "index"
    named: dict[str, str] = {}
    for seconds, _, key in slow:
        named.setdefault(key, f"{noun} {key} ({format_seconds(seconds)})")
    worst = ", ".join(list(named.values())[:_OUTLIERS_NAMED])
    yield Finding(
        "slow-samples",
        "a few samples are very slow",
        f"{len(slow):,} of {counted(count, 'sample')} took {share:.0%} of the time, where "
        f"the median is {format_seconds(profile.median_s)}: {worst}.",
        'Shrink, cache or drop those samples. Meanwhile num_workers="auto", a larger '
        "prefetch_factor or in_order=False keeps one of them from holding up the rest.",
        profile.hottest_place,
        gain_without(share),
    )


RULES = (listing, hdf5_reopened, hdf5_chunks, huge_pictures, slow_storage, slow_samples)
