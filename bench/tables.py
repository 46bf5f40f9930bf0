"""Trains the runs of one of the papers' tables over seeds, skips those that are finished, and prints the table.

Flags of `fastjig train` apply to every run, as in: tables.py paper1-methods --data cifar100 --protocol published
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from fastjig.cli import commands
from fastjig.cli.parser import add_settings
from fastjig.config.registry import list_inapplicable_settings
from fastjig.config.settings import Settings, get_setting_specs
from fastjig.config.sweep import resolve_sweep
from fastjig_pipelines.dataset_names import get_display_name
from fastjig_pipelines.errors import UserError, is_main_process
from fastjig_pipelines.log import log_to_console

Flags = dict[str, Any]
PAPER1_METHODS = [{"method": name} for name in ("baseline", "vos", "cnc", "jigsaw")]
TAGFOG: Flags = {"method": "tagfog"}


def vary_setting(name: str, *values: Any, base: Flags = TAGFOG) -> list[Flags]:
    return [base | {name: value} for value in values]


def _list_ablations() -> list[Flags]:
    disabled_terms = [{"puzzles_per_image": 0}, {"anchor_weight": 0}, {"contrast_weight": 0}]
    return [
        TAGFOG | {key: 0 for index, term in enumerate(disabled_terms) if bits >> index & 1 for key in term}
        for bits in range(8)
    ]


TABLES: dict[str, list[Flags]] = {
    "paper1-methods": PAPER1_METHODS,
    "paper1-scores": [{"method": "jigsaw", "scores": ["msp", "energy", "odin"]}],
    "paper1-grids": vary_setting("grid", 2, 3, 4, 5, 7, 9, base={"method": "jigsaw"}),
    "paper1-backbones": [flags | {"model": "resnet18"} for flags in PAPER1_METHODS if flags["method"] != "vos"],
    "paper2-methods": [
        TAGFOG,
        *({"method": name, "recipe": "paper2"} for name in ("baseline", "vos")),
        *({"method": name} for name in ("logitnorm", "cider")),
    ],
    "paper2-scores": [TAGFOG | {"scores": ["all"]}, {"method": "baseline", "recipe": "paper2", "scores": ["all"]}],
    "paper2-backbones": vary_setting("model", "resnet18", "resnet34", "wide_resnet28_10"),
    "paper2-large-backbones": vary_setting("model", "resnet50", "resnet101"),
    "paper2-ablations": _list_ablations(),
    "paper2-anchors": vary_setting("anchors", "descriptions", "names", "random"),
    "paper2-temperatures": [
        flags
        for name in ("anchor", "contrast")
        for flags in vary_setting(f"{name}_temperature", 0.05, 0.1, 0.2, 0.3, 0.4)
    ],
    "paper2-weights": [
        flags for name in ("anchor", "contrast") for flags in vary_setting(f"{name}_weight", 0.7, 0.9, 1, 1.2, 1.5)
    ],
    "paper2-puzzles": vary_setting("puzzles_per_image", 1, 2, 3, 4),
}


def resolve_table(table: str, seeds: list[int], out: Path, shared_flags: Flags) -> list[Settings]:
    # A method's flag goes only to that method's runs. One that no run reads is left for `run_training` to reject.
    unread_names = set.intersection(*(list_inapplicable_settings(flags["method"]) for flags in TABLES[table]))
    runs = []
    for flags in TABLES[table]:
        if conflicts := flags.keys() & shared_flags.keys() - {"scores"}:
            raise UserError(f"{table} sets {', '.join(sorted(conflicts))} itself")
        words = [
            get_display_name(shared_flags["data"]),
            *(f"{name}={value}" for name, value in flags.items() if name != "scores"),
        ]
        skipped_names = list_inapplicable_settings(flags["method"]) - unread_names
        run_flags = flags | {name: value for name, value in shared_flags.items() if name not in skipped_names}
        runs += resolve_sweep(seeds, "-".join([*words, "seed="]), **{"recipe": "paper"} | run_flags, out=out / table)
    return runs


@log_to_console()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the runs are written to OUT/TABLE")
    parser.add_argument("--format", choices=("table", *commands.REPORT_FORMATTERS), default="table")
    add_settings(parser, (name for name in get_setting_specs() if name not in ("seed", "out")))
    parser.set_defaults(data="cifar100")
    flags = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    table, seeds, out, format = (flags.pop(name) for name in ("table", "seeds", "out", "format"))
    try:
        runs = resolve_table(table, seeds, out, flags)
        from fastjig.workflows.sweep import run_sweep

        run_sweep(runs)
        if is_main_process():
            commands.report([settings.out for settings in runs], format, None)
    except UserError as error:
        sys.exit(f"tables.py: {error}")


if __name__ == "__main__":
    main()
