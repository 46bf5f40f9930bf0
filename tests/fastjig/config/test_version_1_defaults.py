"""A version 1 run of the fast recipe continues with its values, although the recipe has changed."""

import json
import shutil

from fastjig.config.fast_recipe import apply_dataset_size
from fastjig.config.resolver import resolve_settings
from fastjig.storage.run_directory import RunDirectory
from fastjig.workflows.run_config import restore_defaults
from samples import REPOSITORY_ROOT


def test_restore_defaults_keeps_the_version_1_model_and_schedule(tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/v1/interrupted/fast", tmp_path / "run")
    config = json.loads((path := tmp_path / "run/config.json").read_text())
    expected = {"model": "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "image_size": 224, "epochs": 16}
    expected |= {"batch_size": 32, "lr": 5e-4, "head_lr_factor": 10, "stem_lr_factor": 0.12, "score": "joint"}
    expected |= {"puzzle_share": 0.125, "pretrained": True, "grid": 8, "puzzle_weight": 0.1, "penalty": "relu-norm"}
    path.write_text(json.dumps(config | expected))
    settings = restore_defaults(resolve_settings(data="photos", out=path.parent), RunDirectory(path.parent))
    actual = apply_dataset_size(settings, 252).as_flags()
    assert {name: actual[name] for name in expected} == expected
    assert (actual["classifier"], actual["trainable_blocks"], actual["puzzle_type"]) == ("trained", None, "permutation")
