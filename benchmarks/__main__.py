"""Measures titan-elastic beside its peers. Keep the machine otherwise idle."""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks import (
    adoption,
    checks,
    data,
    elastic,
    faults,
    heal,
    link,
    memory,
    overhead,
    readers,
    rounds,
    scale,
    snapshots,
    spares,
)
from benchmarks.tables import table

PARTS = {
    "faults": faults,
    "adoption": adoption,
    "snapshots": snapshots,
    "spares": spares,
    "overhead": overhead,
    "checks": checks,
    "link": link,
    "elastic": elastic,
    "data": data,
    "rounds": rounds,
    "memory": memory,
    "heal": heal,
    "scale": scale,
    "readers": readers,
}
PLOTTED = {
    "stall": "Survivors' stall, s",
    "rejoin": "Kill to first commit, s",
    "goodput": "Goodput, a kill every 15 s",
}


def plot(results, path):
    figure = Figure(figsize=(11, 2.6), layout="constrained")
    panels = figure.subplots(1, len(PLOTTED), sharey=True)
    for axes, (name, title) in zip(panels, PLOTTED.items(), strict=True):
        for system, figures in results.items():
            values = figures[name]
            axes.barh(system, median(values), color="#2a78d6" if "(d)" in system else "#b5b4ad")
            axes.plot(values, [system] * len(values), "|", color="black")
            label = f"  {median(values):.0%}" if name == "goodput" else f"  {median(values):.2f}"
            axes.text(max(values), system, label, va="center")
        axes.set_title(title, loc="left")
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--output", type=Path, default="outputs/benchmarks")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        results = PARTS[name].measure(options.repeats)
        (options.output / f"{name}.json").write_text(json.dumps(results))
        print(f"## {name}: median (range)\n\n{table(results)}\n", flush=True)
        if name == "faults":
            plot(results, options.output / "faults.png")
    print(f"every sample, and the plot, is in {options.output}")


if __name__ == "__main__":
    main()
