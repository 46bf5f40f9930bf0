"""Resolves flags to settings: a recipe, overridden by a `config.json`, overridden by the flags."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import platformdirs

from fastjig.config.config_file import read_config, require_plugins
from fastjig.config.fast_recipe import MODEL_DEPENDENT_NAMES, PUZZLE_NAMES, PUZZLE_TYPE_DEPENDENT_NAMES
from fastjig.config.recipes import get_recipe_overrides
from fastjig.config.registry import list_inapplicable_settings
from fastjig.config.sections import RunConfig
from fastjig.config.settings import (
    Settings,
    get_setting_specs,
    get_shared_specs,
    require_setting_names,
    validate_setting,
)
from fastjig.config.suites import find_paper_suite, resolve_suite_name
from fastjig.config.timm_preprocessing import MODEL_PREPROCESSING_NAMES, read_timm_preprocessing
from fastjig.config.warm_start import read_inherited_settings
from fastjig.storage.migrations import UNSAFE_VERSION_1_SETTINGS, is_version_1
from fastjig.storage.run_directory import RunDirectory
from fastjig_pipelines.dataset_names import find_dataset_name, get_display_name, is_memory_source
from fastjig_pipelines.errors import UserError

logger = logging.getLogger(__name__)


def get_default_data_root() -> str:
    return os.environ.get("FASTJIG_DATA") or platformdirs.user_cache_dir("fastjig")


def resolve_settings(config: str | os.PathLike[str] | None = None, **flags: Any) -> Settings:
    """Return the settings of a run. `flags`, by flat name, override the file `config`, which overrides the recipe.

    A flag whose value is None counts as absent.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    require_setting_names(given)
    explicit_names = frozenset(given)
    if config is not None:
        given = _read_reusable_settings(Path(config), given) | given
    method = validate_setting("method", given.get("method", RunConfig.method))
    specs = get_setting_specs(method)
    given = {name: specs[name].validate_value(value) for name, value in given.items()} | {"method": method}
    if not given.get("data"):
        raise UserError("no dataset: --data takes a name such as cifar100, a directory, a list or an .npz file")

    default_names = frozenset(specs.keys() - given.keys() - {"recipe", "seed"})
    dataset_name = find_dataset_name(given["data"])
    recipe = given.setdefault(
        "recipe", "paper" if dataset_name and find_paper_suite(dataset_name, "squash") else "fast"
    )
    if "weights" in explicit_names:
        inherited = read_inherited_settings(given["weights"], method, recipe)
        given |= {name: specs[name].validate_value(inherited[name]) for name in inherited.keys() - explicit_names}
    overrides = get_recipe_overrides(dataset_name, given)
    size_dependent_names = overrides.pop("size_dependent_names", ())
    require_setting_names(overrides)
    overrides = {name: specs[name].validate_value(value) for name, value in overrides.items()}
    values = {name: spec.default for name, spec in get_shared_specs().items()} | overrides | given

    for name in values.keys() & {"data", "oe_data"}:
        values[name] = values[name] and resolve_data_path(values[name])
    for name in values.keys() & {"descriptions", "weights"}:
        values[name] = values[name] and _make_absolute(values[name])
    if values["class_order"] not in ("", "natural", "alphabetical"):
        values["class_order"] = _make_absolute(values["class_order"])
    if values["ood"] is not None:
        values["ood"] = _remove_duplicates(map(resolve_data_path, values["ood"]))
    if values["suite"]:
        values["suite"] = resolve_suite_name(values["suite"], values["data"], values["resize"])
    values["scores"] = _remove_duplicates((values["score"], *values["scores"]))
    values["data_root"] = _make_absolute(values["data_root"] or get_default_data_root())
    values["out"] = _make_absolute(
        values["out"] or f"runs/{get_display_name(values['data'])}-{method}-{values['seed']}"
    )
    fixed_names = given.keys() | overrides.keys()
    settings = Settings.from_flags(
        values,
        size_dependent_names=tuple(name for name in size_dependent_names if name not in fixed_names),
        explicit_names=explicit_names,
        default_names=default_names,
    )
    if recipe == "fast" and (names := MODEL_PREPROCESSING_NAMES - fixed_names):
        model_settings = read_timm_preprocessing(settings.model.name)  # last, because it imports torch
        settings = settings.override(**{name: model_settings[name] for name in names & model_settings.keys()})
    return settings


def load_finished_run(run: str | os.PathLike[str], **flags: Any) -> tuple[RunDirectory, Settings]:
    """Return the directory of a finished run, and its settings for inference, overridden by `flags`."""
    run_directory = RunDirectory(Path(run).expanduser())
    run_directory.require_finished()
    return run_directory, resolve_settings(run_directory.config, out=run_directory.path, precision="fp32", **flags)


def _read_reusable_settings(path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in `path`, without those specific to its directory, machine, method or model."""
    config = read_config(path)
    # A tracker uploads metrics, so an untrusted file must not enable one.
    names = get_setting_specs().keys() - {"out", "log_with"}
    stored = {name: value for name, value in config.items() if name in names}
    if is_version_1(config) and not _is_config_of_run(path, flags.get("out")):
        stored = {name: value for name, value in stored.items() if name not in UNSAFE_VERSION_1_SETTINGS}
    if flags.get("recipe", stored.get("recipe")) != stored.get("recipe"):
        raise UserError(f"{path} already holds every setting of its recipe: give --config or --recipe, not both")
    if not Path(str(stored.get("data_root"))).is_dir():
        stored.pop("data_root", None)
    if flags.get("method", stored.get("method")) != stored.get("method"):
        for name in ("score", *list_inapplicable_settings(validate_setting("method", flags["method"]))):
            stored.pop(name, None)
        if stored.get("method") == "oe":  # other methods use --oe-data in another way, or not at all
            stored.pop("oe_data", None)
        if stored.get("classifier") == "discriminant":  # not every method supports it
            for name in {"classifier", "scores"}.intersection(config.get("defaults", ())):
                stored.pop(name, None)
    for flag, dependent_names in (("puzzle_type", PUZZLE_TYPE_DEPENDENT_NAMES), ("model", MODEL_DEPENDENT_NAMES)):
        if stored.get("recipe") == "fast" and flags.get(flag, stored.get(flag)) != stored.get(flag):
            for name in dependent_names.intersection(config.get("defaults", ())):
                stored.pop(name, None)
    if stored.get("puzzle_share") == 0 and "puzzle_share" in config.get("defaults", ()) and PUZZLE_NAMES & flags.keys():
        del stored["puzzle_share"]  # any puzzle flag enables the puzzles
    if flags.get("classifier") not in (None, config.get("classifier")):
        for name in {"score", "scores"}.intersection(config.get("defaults", ())):
            stored.pop(name, None)
    require_plugins(config, {"score": None} | stored | flags, path)
    return stored


def _is_config_of_run(path: Path, out: Any) -> bool:
    """Return whether the config at `path` is that of the run in `out`."""
    return bool(out) and Path(_make_absolute(validate_setting("out", out))).resolve() in (
        path.resolve(),
        path.resolve().parent,
    )


def _remove_duplicates(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))


def resolve_data_path(data: str) -> str:
    """Return the canonical name of the dataset `data`, or else its absolute path. A `memory:` source is kept."""
    name = find_dataset_name(data)
    if name and Path(data).is_dir():
        logger.warning(f"{data} is interpreted as a dataset name; for the directory of that name, write ./{data}")
    return name or (data if is_memory_source(data) else _make_absolute(data))


def _make_absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100  (`resolve` would follow symlinks)
