"""From given evidence to findings, the suggestion and the verdict."""

import pytest
import torch

from feedline.doctor import memory
from feedline.doctor.findings import loop
from feedline.doctor.loader_spec import Setting
from feedline.doctor.repeats import Repeats
from feedline.doctor.report import report_on
from feedline.doctor.results import HotLine
from feedline.doctor.sample_profile import SampleTime
from feedline.system import host
from tests.doctor.support import Counter, add_step, add_trial, evidence_for, timing


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Four cores, a step with four threads, and 10 GB free."""
    monkeypatch.setattr(loop, "cores_per_rank", lambda: 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(host, "free_memory", lambda: 10**10)
    monkeypatch.setattr(memory, "_SHARED_MEMORY", tmp_path / "absent")


def report(evidence):
    evidence.suggestion = evidence.choose()
    return report_on(evidence, 1)


def findings(evidence):
    return {finding.kind: finding for finding in report(evidence).findings}


def test_healthy_loader_is_left_as_it_is():
    evidence = evidence_for(num_workers=2)
    add_trial(evidence, "torch", 2, 0.002)
    add_trial(evidence, "feedline", 2, 0.0019)
    add_trial(evidence, "torch", 0, 0.004)
    assert (
        report(evidence).verdict == "Your loader gives 2,000 samples a second and shows no fault."
    )
    assert report(evidence).code.endswith("num_workers=2, ...)  # As it is now.")
    add_trial(evidence, "feedline", 2, 0.001)
    assert report(evidence).verdict.endswith("though the line below was 2.0 times as fast.")


def test_workers_that_cost_more_than_they_give():
    evidence = evidence_for(num_workers=2, sample_s=1e-5)
    add_trial(evidence, "torch", 2, 0.001)
    add_trial(evidence, "torch", 0, 0.0001)
    add_trial(evidence, "feedline", 0, 0.00002)
    found = findings(evidence)["workers-cost-more"]
    assert "num_workers=0" in found.remedy
    assert found.gain == pytest.approx(10)
    assert [(row.library, row.workers, row.role) for row in report(evidence).sweep] == [
        ("torch", 0, ""),
        ("feedline", 0, "suggested"),
        ("torch", 2, "yours"),
    ]
    code = "loader = feedline.DataLoader(dataset, batch_size=4, num_workers=0, ...)"
    assert report(evidence).code == code


def test_slow_storage():
    evidence = evidence_for(sample_s=0.004, blocked=0.9)
    evidence.profile.hot_lines = [HotLine("data.py:7", "file.read()", 0.9, "")]
    add_trial(evidence, "torch", 0, 0.016)
    add_trial(evidence, "torch", 8, 0.002)
    found = findings(evidence)["slow-storage"]
    assert (found.place, found.gain) == ("data.py:7", 8)
    assert 'num_workers="auto"' in found.remedy
    assert report(evidence).blocked == pytest.approx(0.9)


@pytest.mark.parametrize(("sample_s", "blocked"), [(0.004, 0.4), (0.0004, 1)])
def test_short_waits_are_not_slow_storage(sample_s, blocked):
    assert not findings(evidence_for(sample_s=sample_s, blocked=blocked))


@pytest.mark.parametrize(
    ("pauses_s", "named"),
    [
        ([0.02, 0.04, 0.03], "index 1 (40 ms), index 2 (30 ms), index 0 (20 ms)."),
        ([2], "index 0 (2 s)."),
        ([0.04, 0.04], None),  # They may be garbage collections.
        ([0.0101] * 3, None),  # They are under a quarter of the time.
        ([0.03] * 20, None),  # They are not a few.
    ],
)
def test_a_few_very_slow_samples(pauses_s, named):
    evidence = evidence_for()
    evidence.profile.times += [SampleTime(s, s, str(key)) for key, s in enumerate(pauses_s)]
    if named:
        assert findings(evidence)["slow-samples"].evidence.endswith(named)
    else:
        assert not findings(evidence)


@pytest.mark.parametrize(
    ("restart_s", "batches", "step_s", "slow"),
    [
        (0.5, 100, None, True),
        (0.5, 1000, None, False),
        (6, 100_000, None, True),
        (0.2, 10, None, False),
        (0.2, 10, 0.01, True),
    ],
)
def test_slow_start(restart_s, batches, step_s, slow):
    evidence = evidence_for(num_workers=1)
    add_trial(evidence, "torch", 1, 0.01, restart_s, batches)
    if step_s:
        add_step(evidence, step_s, 0.03)
    assert ("slow-start" in findings(evidence)) == slow


@pytest.mark.parametrize(("persistent", "remedy"), [(False, "persistent_w"), (True, "__init__")])
def test_remedy_for_a_slow_start(persistent, remedy):
    evidence = evidence_for(num_workers=1, persistent_workers=persistent)
    add_trial(evidence, "torch", 1, 0.01, restart_s=1.01, batches=100)
    found = findings(evidence)["slow-start"]
    assert found.evidence.endswith("1 s for its first batch, which is 50% of the epoch.")
    assert remedy in found.remedy


@pytest.mark.parametrize(
    ("library", "arguments", "count"),
    [
        ("torch", {}, 18),
        ("feedline", {}, None),
        ("feedline", {"memory_limit": "12GB"}, 14),
        ("feedline", {"memory_limit": "1TB", "seed": 0}, 18),
    ],
)
def test_batches_in_flight_that_will_not_fit(library, arguments, count):
    evidence = evidence_for(library, num_workers=2, prefetch_factor=8, **arguments)
    evidence.profile.sample_bytes = 250e6
    if count:
        found = findings(evidence)["memory-in-flight"]
        assert found.evidence.startswith(f"{count} batches of 1 GB")
        assert "memory_limit" in found.remedy
    else:
        assert not findings(evidence)


def test_trainer_that_unpickles_heavy_batches():
    evidence = evidence_for(num_workers=2)
    add_trial(evidence, "torch", 2, 0.011, receive_s=0.01, batch_objects=200)
    add_trial(evidence, "torch", 0, 0.004)
    add_step(evidence, 0.015, 0.025)
    assert list(findings(evidence)) == ["heavy-batches"]
    assert "200 separate objects" in findings(evidence)["heavy-batches"].evidence


@pytest.mark.parametrize(("threads", "kind"), [(4, "competing-for-cores"), (2, "costly-samples")])
def test_workers_that_compete_with_the_step_for_cores(monkeypatch, threads, kind):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    evidence = evidence_for(num_workers=2, sample_s=0.004)
    add_step(evidence, 0.02, 0.036, wait_s=0.001)
    assert list(findings(evidence)) == [kind]


def test_cheap_samples_are_not_blamed_for_a_slower_loop():
    evidence = evidence_for(sample_s=1e-6)
    add_step(evidence, 0.02, 0.03)
    assert report(evidence).verdict.endswith("though loading costs little.")


def test_step_that_is_the_bottleneck():
    evidence = evidence_for(num_workers=2, sample_s=0.004, blocked=1)
    add_trial(evidence, "torch", 2, 0.008)
    add_trial(evidence, "torch", 8, 0.002)
    add_step(evidence, 0.05, 0.052)
    assert list(findings(evidence)) == ["step-bound"]
    assert report(evidence).verdict.endswith("the step is the bottleneck.")
    assert [one.role for one in report(evidence).loops] == ["preloaded", "yours"]
    assert report(evidence).code.endswith("# As it is now.")


def test_the_fewest_workers_that_keep_up_are_suggested_and_gains_stop_at_the_ceiling():
    evidence = evidence_for(sample_s=0.004, blocked=1)
    for workers in (0, 1, 2, 8):
        add_trial(evidence, "torch", workers, 0.016 / max(1, workers))
    add_step(evidence, 0.016, 0.032)
    evidence.loops[Setting("torch", 2)] = timing(0.02, 0.004)
    assert [one.role for one in report(evidence).loops] == ["preloaded", "yours", "suggested"]
    assert evidence.suggestion == Setting("torch", 2)
    gains = {kind: finding.gain for kind, finding in findings(evidence).items()}
    assert gains == {"slow-storage": 2, "too-few-workers": 1.6}
    assert report(evidence).verdict.startswith("Loading takes 50% of your loop's time")


@pytest.mark.parametrize(
    ("kind", "dataset", "repeats"),
    [
        ("repeated-draws", None, Repeats(generators=("dataset.rng",))),
        ("repeated-draws", Counter(), Repeats(generators=("dataset.rng",))),
        ("repeated-stream", Counter(), Repeats(stream=True)),
    ],
)
@pytest.mark.parametrize("ours_repeats", [False, True])
def test_repeats_come_first_and_are_never_suggested(kind, dataset, repeats, ours_repeats):
    evidence = evidence_for(dataset=dataset, num_workers=2, blocked=1)
    evidence.repeats = {"torch": repeats, "feedline": repeats if ours_repeats else Repeats()}
    add_trial(evidence, "torch", 2, 0.001)
    add_trial(evidence, "feedline", 2, 0.002)
    add_trial(evidence, "torch", 0, 0.004)
    first, _ = report(evidence).findings
    assert first.kind == kind
    assert report(evidence).verdict == f"Before any tuning, fix this: {first.title}."
    assert ("change the import" in first.remedy) != ours_repeats
    assert evidence.suggestion == (Setting("torch", 0) if ours_repeats else Setting("feedline", 2))


@pytest.mark.parametrize(("library", "warned"), [("torch", True), ("feedline", False)])
def test_loader_without_workers_is_warned_of_what_its_own_would_repeat(library, warned):
    evidence = evidence_for(library)
    evidence.repeats["torch"] = Repeats(generators=("dataset.rng",))
    assert not findings(evidence)
    assert any("dataset.rng" in note for note in report(evidence).notes) == warned
