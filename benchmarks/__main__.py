"""Run the benchmarks: `python -m benchmarks [NAME ...]`, where a name may be a prefix."""

import argparse
import importlib
import json
import pkgutil
import warnings
from pathlib import Path

from benchmarks import harness, workloads


def all_workloads():
    """Each workload's name, and the function that prepares its `Race`."""
    found = {}
    for module in pkgutil.iter_modules(workloads.__path__):
        loaded = importlib.import_module(f"{workloads.__name__}.{module.name}")
        found |= {f"{module.name}.{name}": make for name, make in loaded.WORKLOADS.items()}
    return found


def report(name, race, medians):
    print(f"\n{name} ({race.unit})")
    for contender, median in medians.items():
        print(f"  {contender:<40}{median:>14,.{0 if median >= 100 else 3}f}")
    verdicts = []
    for target in race.targets:
        peer, ratio = harness.compare(race, medians, target)
        verdict = "met" if ratio >= target.ratio else "MISSED"
        print(f"  {target.ours} / {peer}: {ratio:.2f}x, target {target.ratio:g}x, {verdict}")
        verdicts.append({"ours": target.ours, "peer": peer, "ratio": ratio, "target": target.ratio})
    return {"unit": race.unit, "medians": medians, "ratios": verdicts}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--list", action="store_true", help="list the workloads")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", help="prefixes of the contenders to run")
    parser.add_argument("--json", type=Path, help="add the figures to this file")
    arguments = parser.parse_args()
    prefixes = tuple(arguments.names or [""])
    chosen = {name: make for name, make in all_workloads().items() if name.startswith(prefixes)}
    if not chosen:
        parser.error("no workload has such a name; see --list")
    if arguments.list:
        print("\n".join(chosen))
        return
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for name, make in chosen.items():
        race = make()
        if arguments.only:
            only = tuple(arguments.only)
            race.contenders = {k: v for k, v in race.contenders.items() if k.startswith(only)}
            race.targets = []
        result = report(name, race, harness.run(race, arguments.rounds))
        if arguments.json:
            saved = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
            arguments.json.write_text(json.dumps(saved | {name: result}, indent=1))


if __name__ == "__main__":
    main()
