"""Writes a run's `config.json`, and compares a command with the run that its output directory already contains."""

import json
from typing import Any

from fastjig.config.config_file import describe_plugins
from fastjig.config.registry import METHODS, SCORES, list_inapplicable_settings
from fastjig.config.settings import Settings
from fastjig.config.specs import format_flag
from fastjig.data.input_digests import describe_splits, list_changed_inputs
from fastjig.scores.known_outliers import OutlierAwareScore
from fastjig.storage.atomic_io import read_json, write_json
from fastjig.storage.migrations import is_version_1, migrate_config
from fastjig.storage.run_directory import METADATA_KEYS, MUTABLE_ON_RESUME, RunDirectory
from fastjig.storage.tensor_io import load_tensors
from fastjig_pipelines.errors import UserError
from fastjig_pipelines.sources.splits import Splits

# What `auto` chooses for these depends on the machine. `config.json` has the choice under `runtime`.
RUNTIME_SETTINGS = ("precision", "pipeline", "compile")


def read_started_config(run_directory: RunDirectory) -> dict[str, Any] | None:
    """Return the config of the run in `run_directory`, or None if it has no artifacts to resume from."""
    config = migrate_config(read_json(run_directory.config)) if run_directory.config.exists() else None
    has_unrelated_files = run_directory.has_artifacts if config is None else not config.keys() >= METADATA_KEYS
    if has_unrelated_files:
        raise UserError(f"{run_directory.path} contains files that a run would overwrite: choose another --out")
    return config if run_directory.has_artifacts else None


def check_method_settings(settings: Settings, run_directory: RunDirectory) -> None:
    """Reject a flag that the method would ignore, unless this continues a version 1 run, which accepted it."""
    names = sorted(settings.explicit_names & list_inapplicable_settings(settings.method))
    ignores_outliers = "oe_data" in settings.explicit_names and _ignores_known_outliers(settings)
    if (names or ignores_outliers) and not is_version_1(read_started_config(run_directory) or {}):
        if not names:
            raise UserError(
                f"--oe-data has no effect with --score {settings.evaluation.score}: use --score joint, or "
                "distance_ratio with a discriminant, or --method oe"
            )
        method_names = " or ".join(method for method, entry in METHODS.items() if names[0] in entry.specs)
        raise UserError(
            f"{format_flag(names[0])} has no effect with --method {settings.method}: remove it, or use --method "
            f"{method_names}"
        )


def _ignores_known_outliers(settings: Settings) -> bool:
    is_outlier_aware = issubclass(SCORES[settings.evaluation.score].load_class(), OutlierAwareScore)
    return settings.method == "jigsaw" and bool(settings.oe_data) and not is_outlier_aware


def restore_defaults(settings: Settings, run_directory: RunDirectory) -> Settings:
    """A setting left to its default, both now and when the run began, keeps the value that the run began with."""
    if (config := read_started_config(run_directory)) is None:
        return settings
    names = (settings.default_names & set(config["defaults"]) & config.keys()) - MUTABLE_ON_RESUME
    if config.get("puzzle_type") == "mosaic":
        names -= {"puzzle_share"}  # its default depends on whether any other puzzle flag is given
    restored = {name: config[name] for name in names}
    if settings.runtime.precision == config["precision"] == "auto":
        restored["precision"] = config["runtime"]["precision"]
    return settings.override(
        **restored, size_dependent_names=tuple(name for name in settings.size_dependent_names if name not in names)
    )


def check_settings(settings: Settings, run_directory: RunDirectory) -> None:
    """Reject a directory whose run has other settings than `settings`, in which `auto` is resolved."""
    if (config := read_started_config(run_directory)) is None:
        return
    stored = config | config["runtime"]
    differences = [
        f"{format_flag(name)} is {value}, but config.json has {stored[name]}"
        for name, value in json.loads(json.dumps(settings.as_flags())).items()
        if name not in MUTABLE_ON_RESUME and stored.get(name, value) != value
    ]
    if differences:
        listing = "; ".join(differences)
        raise UserError(f"cannot resume {run_directory.path}: {listing}. Use another --out")


def check_inputs(
    settings: Settings, run_directory: RunDirectory, inputs: dict[str, Any], data_checksum: int, remedy: str
) -> None:
    """Reject `inputs` that differ from those that the run began with. A version 1 run has only `data_checksum`."""
    config = migrate_config(read_json(run_directory.config))
    stored = config.get("inputs", {})
    if is_version_1(config) and run_directory.is_finished:
        results = run_directory.read_results()
        stored = {"classes": sorted(results["classes"] + results["holdout_classes"])}
    if changes := list_changed_inputs(stored, inputs, settings):
        raise UserError(f"{' and '.join(changes)} have changed since {run_directory.path} began: {remedy}")
    if is_version_1(config):
        run_directory.check_data(settings.data.source, data_checksum, remedy)


def check_splits(
    settings: Settings,
    run_directory: RunDirectory,
    splits: Splits,
    remedy: str = "give the original images with --data",
) -> None:
    """Reject `splits` that differ from those of the finished run."""
    inputs = describe_splits(splits, settings.data.source)
    check_inputs(settings, run_directory, inputs, splits.compute_checksum(), remedy)


def begin_run(requested: Settings, settings: Settings, run_directory: RunDirectory, metadata: dict[str, Any]) -> None:
    """Write `config.json` for a new run, or check an existing run against the same content.

    `settings` is `requested` with every automatic value resolved. `metadata` has the keys of `METADATA_KEYS`
    that describe the inputs and the machine.
    """
    check_settings(settings, run_directory)
    if not run_directory.has_artifacts:
        config = settings.as_flags() | {name: getattr(requested.runtime, name) for name in RUNTIME_SETTINGS}
        config["runtime"] = {name: getattr(settings.runtime, name) for name in RUNTIME_SETTINGS}
        config["defaults"] = sorted(settings.default_names & config.keys())
        write_json(run_directory.config, config | describe_plugins(settings) | metadata)
        return

    config, inputs = read_json(run_directory.config), dict(metadata["inputs"])
    # Outliers are scored only after training, so they may change until then.
    unevaluated = {} if run_directory.is_finished else {"ood": inputs.pop("ood")}
    check_inputs(settings, run_directory, inputs, metadata["data_checksum"], "use another --out")
    if run_directory.is_finished:
        load_tensors(run_directory.detector)  # verifies its checksum
    elif "inputs" in config and config["inputs"] | unevaluated != config["inputs"]:
        write_json(run_directory.config, config | {"inputs": config["inputs"] | unevaluated})
