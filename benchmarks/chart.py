"""Draw the README's chart: `python -m benchmarks.chart FIGURES.json docs/speed.png`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

#: For each group, its colour and its bars: a label, a workload and our contender.
GROUPS = {
    "The changed import alone": (
        "#2f6db5",
        [
            ("Hugging Face table of numbers", "stock.later.numbers", "feedline 0"),
            ("TensorDataset", "engine.tensors", "feedline 0"),
            ("CIFAR-10, augmented", "stock.later.cifar", "feedline 2"),
            ("3D volumes, augmented", "engine.volumes", "feedline 2"),
            ("Tiny samples, your own class", "engine.tiny", "feedline 2"),
            ("Tokens, a padding collate_fn", "engine.tokens", "feedline 2"),
            ("torchvision's ImageFolder", "stock.later.folder-training", "feedline 2"),
        ],
    ),
    "With Feedline's datasets": (
        "#2a9160",
        [
            ("Windows of HDF5 episodes", "sources.windows_episodes", "feedline auto"),
            ("HDF5, contiguous", "sources.hdf5_contiguous", "feedline auto"),
            ("Pairs of .npy files", "sources.npy_pairs", "feedline auto"),
            ("JPEG folder, cached", "images.medium", "feedline cached 2"),
            ("JPEG folder", "images.medium", "feedline 2"),
        ],
    ),
}


def against_best_peer(medians, ours):
    peer = max((name for name in medians if not name.startswith("feedline")), key=medians.get)
    return medians[ours] / medians[peer], peer.split()[0].replace("dali", "DALI")


def draw(figures):
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for title, (colour, bars) in GROUPS.items():
        results = [against_best_peer(figures[name]["medians"], ours) for _, name, ours in bars]
        lengths = [ratio - 1 for ratio, _ in results]
        axes.barh([bar[0] for bar in bars], lengths, left=1, color=colour, label=title)
        for (label, *_), (ratio, peer) in zip(bars, results, strict=True):
            axes.text(max(ratio, 1), label, f"  {ratio:.1f}x {peer}", va="center")
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100, 200], [f"{tick}x" for tick in ticks])
    axes.set(xlim=(0.7, 800), xlabel="Samples a second, against the best peer (2 cores, log scale)")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure


if __name__ == "__main__":
    source, target = sys.argv[1:]
    draw(json.loads(Path(source).read_text())).savefig(target, dpi=110)
