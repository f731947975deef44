"""What users install and import."""

import subprocess
import sys
import zipfile

import feedline
from tests.engine.support import ROOT, run_script
from tests.project.test_docs import examples


def test_the_exports():
    assert " ".join(feedline.__all__) == (
        "ArrayDataset BatchContext BatchSource BlockShuffleSampler Cached DataLoader HDF5Dataset "
        "ImageDataset ImageFolder NpyDataset PackedList Windows diagnose install rng"
    )
    assert [getattr(feedline, name).__name__ for name in feedline.__all__] == feedline.__all__


def test_the_wheel_runs_the_readmes_example_without_any_extra(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    installed = tmp_path / "installed"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed)
    assert (installed / "feedline/py.typed").exists()
    assert (installed / "feedline/doctor/page.html").exists()
    extras = "h5py imagecodecs torchvision PIL simplejpeg rich matplotlib pyinstrument ray"
    source = [
        f"import sys; sys.modules.update(dict.fromkeys({extras.split()}))",
        examples(ROOT / "README.md")[0],
        "import feedline.cli; print(feedline.__file__)",
    ]
    output = run_script(tmp_path, "\n".join(source), env={"PYTHONPATH": str(installed)})
    assert output.splitlines()[-1] == str(installed / "feedline/__init__.py")


def test_the_demo_finds_identical_losses():
    demo = [sys.executable, ROOT / "examples/digits.py"]
    assert "losses are identical" in subprocess.run(demo, capture_output=True, text=True).stdout
