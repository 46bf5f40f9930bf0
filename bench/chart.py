"""Draws the README's chart from the results of `throughput.py`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

LABELS = {
    "published": "stock, as published",
    "tuned": "stock, tuned",
    "ceiling": "stock, tuned, no data loading",
    "fastjig": "fastjig",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="such as bench/results/throughput*-cpu.json")
    parser.add_argument("--methods", nargs="+", default=["jigsaw", "cnc", "tagfog"])
    parser.add_argument("--out", type=Path, default=Path("docs/throughput.png"))
    arguments = parser.parse_args()
    results = [json.loads(path.read_text()) for path in arguments.results]
    figure = Figure((9, 2.2), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(arguments.methods), sharey=True, squeeze=False)[0]
    for method, panel in zip(arguments.methods, panels, strict=True):
        rows = {row["version"]: row for result in results for row in result["rows"] if row["method"] == method}
        seconds = [rows[version]["epoch_seconds"] for version in LABELS]
        bars = panel.barh(list(LABELS.values()), seconds, color=["#b0b7bf"] * 3 + ["#2166ac"])
        panel.bar_label(bars, [f"{value:,.{int(value < 100)}f} s" for value in seconds], padding=3)
        panel.set(xlim=(0, 1.3 * max(seconds)), ylim=(len(LABELS) - 0.5, -0.5), xticks=[])
        panel.set_title(f"{method}, {rows['fastjig']['image_size']} px", loc="left", fontsize=10)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    hardware = results[0]["hardware"]
    machine = f"{hardware['cores']} CPU cores" if hardware["device"] == "cpu" else hardware["device"]
    figure.suptitle(f"An epoch of CIFAR-100 on {machine}: lower is faster", fontsize=11)
    figure.savefig(arguments.out, metadata={"Software": None})


if __name__ == "__main__":
    main()
