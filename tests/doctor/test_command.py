"""`feedline doctor`, as a user types it."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

from feedline.cli import main
from tests.doctor.support import AMPLE_S

TRAIN = """
import signal, sys, time, torch

class Slow:
    def __len__(self):
        return 48
    def __getitem__(self, index):
        print("loading", end="")
        signal.raise_signal(signal.SIGALRM) if "hang" in sys.argv else time.sleep(0.001)
        return torch.ones(2)

def make_loader():
    return torch.utils.data.DataLoader(Slow(), 4)

def fail():
    raise OSError("no such folder")

def step(batch):
    time.sleep(0.01)

dataset = Slow()

if __name__ == "__main__":
    print("arguments:", sys.argv[1:])
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(range(6)):
            pass
    loader = make_loader()
    next(iter(loader))
    for number, batch in enumerate(loader):
        step(batch)
        if number == 3 and "brief" in sys.argv:
            sys.exit()
    open("checkpoint", "w").close()
"""


@pytest.fixture(autouse=True)
def project(own_setting_only, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", ["feedline"])
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "broken.py").write_text("import no_such_library\n")
    (tmp_path / "idle.py").write_text("")
    stock_iter = torch.utils.data.DataLoader.__iter__
    yield
    assert torch.utils.data.DataLoader.__iter__ is stock_iter
    for name in ("train", "broken"):
        sys.modules.pop(name, None)


def doctor(*arguments):
    return main(["doctor", "--seconds", str(AMPLE_S), *arguments])


def test_the_command_in_a_process_of_its_own():
    command = [sys.executable, "-m", "feedline", "doctor", "--", "idle.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "feedline doctor: idle.py looped over no DataLoader in its own process\n"


def test_unmodified_script_with_its_own_step(tmp_path, capfd):
    options = ["--steps", "5", "--json", "--html", "page.html"]
    assert doctor(*options, "--", "train.py", "--json", "é") == 0
    out, err = capfd.readouterr()
    report = json.loads(out)
    assert "arguments: ['--json', 'é']" in err
    assert report["subject"].startswith("Slow of 48 samples, in batches of 4; torch, num_workers=0")
    preloaded, yours = report["loops"]
    assert preloaded["batch_s"] > 0.01
    assert yours["batch_s"] > 0.01 + 4 * 0.001
    assert report["verdict"].replace("'", "&#39;") in (tmp_path / "page.html").read_text("utf-8")
    assert not os.path.exists("checkpoint")


def test_a_loader_is_chosen_by_its_number(capfd):
    assert doctor("--loader", "1", "--steps", "5", "--", "train.py") == 0
    assert "range of 6 samples" in capfd.readouterr().out


def test_a_script_that_loops_with_epochs(tmp_path, capfd):
    (tmp_path / "ahead.py").write_text(
        "import feedline, train\n"
        "for _, batches in feedline.DataLoader(train.dataset, 4, num_workers=1).epochs(1000):\n"
        "    for batch in batches: train.step(len(batches))\n"
    )
    assert doctor("--json", "--", "ahead.py") == 0
    roles = [loop["role"] for loop in json.loads(capfd.readouterr().out)["loops"]]
    assert roles[:2] == ["preloaded", "yours"]


def test_script_that_ends_early_is_examined_without_its_step(capfd):
    assert doctor("--", "train.py", "brief") == 0
    assert "The script ended before every loop was timed" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["train.py:make_loader", "--step", "train:step"], "The loop with your step"),
        (["train:dataset", "--batch-size", "3"], "in batches of 3; feedline"),
    ],
)
def test_targets_and_plain_output_when_piped(capfd, arguments, expected):
    assert doctor(*arguments) == 0
    out = capfd.readouterr().out
    assert expected in out
    assert "\x1b" not in out
    assert "loadingloading" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.py"], "feedline doctor -- train.py"),
        (["missing.py:loader"], "there is no file missing.py"),
        (["train.py:nothing"], "train.py has no nothing"),
        (["train.py:time"], "a loader or a dataset, not module"),
        (["train.py:fail"], "OSError: no such folder (at train.py:16)"),
        (["broken.py:loader"], "No module named 'no_such_library' (at broken.py:1)"),
        (["--", "idle.py"], "looped over no DataLoader"),
        # The dataset makes the time run out at once, by raising the timer's signal.
        (["--", "train.py", "hang"], f"hangs: no answer in {AMPLE_S} s, at train.py:9"),
    ],
)
def test_failures_get_one_line_and_a_status(capfd, arguments, message):
    assert doctor(*arguments) == 1
    out, err = capfd.readouterr()
    assert not out
    assert message in err.splitlines()[-1]
    assert "Traceback" not in err


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["a.py:b", "--", "a.py"],
        ["a.py:b", "--seconds", "nan"],
        ["a.py:b", "--html", "train.py"],
    ],
)
def test_bad_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *arguments])


def test_the_timer_stops_a_script_that_hangs(tmp_path, capfd):
    (tmp_path / "stuck.py").write_text(
        "import time, torch\nlist(torch.utils.data.DataLoader([1000], None, collate_fn=time.sleep))"
    )
    assert main(["doctor", "--seconds", "0.1", "--", "stuck.py"]) == 1
    assert "loading hangs: no answer in 0.1 s" in capfd.readouterr().err


def test_missing_extra(monkeypatch, capfd):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "rich" else find_spec(n)
    )
    assert main(["doctor", "train.py:make_loader"]) == 1
    assert 'needs rich: install Feedline with its "doctor" extra' in capfd.readouterr().err


def test_run_is_dispatched(tmp_path):
    (tmp_path / "exits.py").write_text("raise SystemExit(7)")
    assert main(["run", "exits.py"]) == 7
