"""Diagnosing changes nothing, ends in time, and reports users' text as text."""

import glob
import html.parser
import io
import json
import random
import threading
import time

import numpy as np
import psutil
import pytest
import rich.console
import torch

import feedline
from feedline.doctor import DiagnosisError, budget, child, memory, sample_profile, sweep
from feedline.doctor.loader_spec import LoaderSpec
from feedline.doctor.places import Place
from feedline.doctor.profilers import Frame
from feedline.doctor.trial import run_trial
from tests.doctor.support import AMPLE_S, Numbers, diagnose, evidence_for, in_child, place_of


class Remote(Numbers):
    def __getitem__(self, index):
        time.sleep(0.002)
        return index


def test_every_setting_is_timed_with_real_processes(briefly, monkeypatch):
    monkeypatch.setattr(sweep, "cores_per_rank", lambda: 1)
    monkeypatch.setattr(sweep, "_MOST_BLOCKED_WORKERS", 2)
    report = diagnose(Remote(), lambda batch: time.sleep(0.005))
    rows = {(row.library, row.num_workers): row for row in report.sweep}
    counts = {(library, count) for library in ("torch", "feedline") for count in (0, 1, 2)}
    assert set(rows) == counts | {("feedline", "auto")}, report.notes
    assert 0 < rows["torch", 0].samples_per_second < 1 / 0.002
    assert all(row.first_batch_s > 0.002 for row in rows.values())
    assert rows["torch", 2].peak_bytes > 0
    preloaded, yours, *_ = report.loops
    assert preloaded.batch_s > 0.005
    assert yours.wait_s > 4 * 0.002
    assert yours.batch_s > yours.wait_s + 0.005


def test_a_trial_counts_objects_and_times_a_second_start():
    class Sentences(Numbers):
        def __getitem__(self, index):
            return [str(number) for number in range(50)]

    def start_slowly(worker):
        time.sleep(0.1)

    arguments = {"num_workers": 1, "collate_fn": list, "worker_init_fn": start_slowly}
    spec = LoaderSpec.of(torch.utils.data.DataLoader(Sentences(), 4, **arguments))
    limits = {"number": 1, "batch_size": 4, "seconds": 0.01, "limit_s": AMPLE_S}
    profile = evidence_for().profile
    trial = in_child(run_trial, spec, spec.setting, profile, memory.PeakMemory(), **limits)
    assert trial.batch_objects == 1 + 4 + 4 * 50
    assert trial.timing.restart_s > 0.1
    assert trial.receive_s > 0


class Stateful(Numbers):
    def __init__(self, file):
        self.length, self.reads, self.rng, self.file = 64, 0, random.Random(0), file

    def __getitem__(self, index):
        self.reads += 1
        self.file.read(1)
        return torch.tensor([index, self.rng.random(), torch.rand(()), np.random.rand()])


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (torch.utils.data.DataLoader, {}),
        (torch.utils.data.DataLoader, {"num_workers": 1, "persistent_workers": True}),
        (feedline.DataLoader, {"num_workers": "auto"}),
    ],
)
def test_training_goes_on_as_if_there_had_been_no_diagnosis(
    own_setting_only, tmp_path, kind, arguments
):
    (tmp_path / "bytes").write_bytes(bytes(1000))

    def step(batch):
        torch.rand(1), np.random.rand(), random.random()

    def train(diagnosed):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        with open(tmp_path / "bytes", "rb", buffering=0) as file:
            dataset, generator = Stateful(file), torch.Generator().manual_seed(1)
            loader = kind(dataset, 8, shuffle=True, generator=generator, **arguments)
            if diagnosed:
                children = set(psutil.Process().children())
                assert feedline.diagnose(loader, step, seconds=AMPLE_S, steps=20).loops
                assert (dataset.reads, file.tell()) == (0, 0)
                assert set(psutil.Process().children()) <= children
                assert kind is not feedline.DataLoader or not loader.stats.batches
            return [*loader, *loader, torch.rand(1), np.random.rand(), random.random()]

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_sampler_that_runs_only_once_is_not_used_up(own_setting_only):
    class Named(Numbers):
        def __getitem__(self, index):
            return {"label": index}

    batches = ([n, n + 1] for n in range(5000))
    loader = torch.utils.data.DataLoader(Named(), batch_sampler=batches, num_workers=1)
    assert feedline.diagnose(
        loader, lambda batch: batch.pop("label"), seconds=AMPLE_S, steps=20
    ).loops
    assert next(batches) == [0, 1]


class Hanging(Numbers):
    """Without workers, and in the first of two, but not in the one that the profile plays."""

    def __init__(self, marker):
        self.marker, self.length = marker, 100

    def __getitem__(self, index):
        info = torch.utils.data.get_worker_info()
        if info is None or (info.id, info.num_workers) == (0, 2):
            self.marker.touch(), threading.Event().wait()
        return index


@pytest.mark.parametrize("workers", [0, 2])
def test_hang_ends_with_the_time_and_names_the_line(briefly, monkeypatch, tmp_path, workers):
    marker = tmp_path / "hanging"
    monkeypatch.setattr(budget, "perf_counter", lambda: AMPLE_S * marker.exists())
    children = set(psutil.Process().children(recursive=True))
    with pytest.raises(DiagnosisError, match="loading hangs") as caught:
        diagnose(Hanging(marker), num_workers=workers)
    assert place_of(Hanging.__getitem__, ".wait()") in str(caught.value)
    assert set(psutil.Process().children(recursive=True)) <= children


class Broken(Numbers):
    def __getitem__(self, index):
        raise KeyError("no such label")


class Crashing(Numbers):
    def __getitem__(self, index):
        psutil.Process().kill()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (Broken(), r"KeyError: 'no such label' \(at .*test_diagnose.py:\d+\)$"),
        (Crashing(), "died with status -9"),
        (torch.utils.data.DataLoader(Numbers(0)), "no samples"),
        ([object()] * 100, "default_collate"),
        ("train.py", "a loader or a dataset, not str"),
        (lambda: None, "a loader or a dataset, not NoneType"),
    ],
)
def test_bad_targets(briefly, target, message):
    with pytest.raises(DiagnosisError, match=message):
        feedline.diagnose(target, seconds=AMPLE_S)


def test_error_in_the_step_is_the_callers_own(briefly):
    with pytest.raises(ZeroDivisionError):
        diagnose(Numbers(), lambda batch: 1 / 0)


def test_memory_is_read_again_if_a_worker_started_meanwhile(monkeypatch):
    trees, totals = iter([[1], [1], [1, 2], [1, 2], [1, 2]]), iter([100, 60, 130])
    monkeypatch.setattr(memory, "process_tree", lambda pid: next(trees))
    monkeypatch.setattr(memory, "footprint", lambda processes: next(totals))
    assert memory.PeakMemory().read() == 30


def test_where_there_is_no_fork(monkeypatch):
    monkeypatch.setattr(child, "START_METHOD", "spawn")
    assert in_child(lambda: "sent by value") == "sent by value"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_every_form(own_setting_only, monkeypatch, tmp_path):
    folder = tmp_path / ("[red]<script>x é 数\x1b[2J " + "long name " * 12)
    folder.mkdir()
    file = folder / "data.py"
    file.write_text(
        "def load(self, index):\n    return len(glob.glob('<img src=x>[bold]*'))\n", "utf-8"
    )
    names = {"glob": glob}
    exec(compile(file.read_text(), str(file), "exec"), names)
    dataset = type("<b>[/]Set", (Numbers,), {"__getitem__": names["load"]})()

    def sample_stacks(work):  # A profile of a moment might have missed the line.
        work()
        entry = Frame("read", Place(sample_profile.__file__, 1))
        return [([entry, Frame("load", Place(str(file), 2))], 1)], True

    monkeypatch.setattr(sample_profile, "sample_stacks", sample_stacks)
    report = diagnose(dataset, lambda batch: None, num_workers=1)

    terminal = rich.console.Console(file=io.StringIO(), force_terminal=True, width=40)
    terminal.print(report, soft_wrap=True)
    page = Page(report.to_html())
    for text in (str(report), terminal.file.getvalue(), page.text):
        assert f"{file}:2".replace("\x1b", r"\x1b") in text
        assert "<img src=x>[bold]*" in text
        assert "<b>[/]Set" in text
        assert "\x1b[2J" not in text
    assert str(report).splitlines()[0] == report.verdict
    assert "\x1b" not in str(report)
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") >= 2
    assert {span.worker for span in report.timelines[0].spans} == {-1, 0}
    assert json.loads(report.to_json())["hot_lines"][0]["place"] == f"{file}:2"
