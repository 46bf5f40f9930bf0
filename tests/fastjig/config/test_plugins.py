import json
import shutil
import sys
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pytest
import torch

from fastjig import Detector, Method, Score, UserError, evaluate_run, register_method, register_score
from fastjig.cli.parser import main
from fastjig.config.registry import METHODS, SCORES
from fastjig.config.resolver import resolve_settings
from fastjig.methods import Baseline, Cider, Jigsaw
from fastjig.methods.base import Task
from fastjig.models.network import Architecture, Network, Outputs
from fastjig.scores import Energy, NearestNeighbor
from fastjig.scores.base import build_score
from samples import TINY_FLAGS, format_flags, load_digit_arrays, load_photo_crops, write_images

PLUGIN_SOURCE = """
from torch.nn.functional import cross_entropy
from fastjig import Method, Score, register_method, register_score

@register_method("scaled")
class Scaled(Method):
    class Config:
        loss_scale: float = 1.0

    def compute_losses(self, outputs, labels):
        return self.config.loss_scale * cross_entropy(outputs.logits, labels)

@register_score("shifted")
class Shifted(Score):
    class Config:
        shift: float = 0.0

    def fit(self, training):
        self.state["count"] = len(training.labels)

    def score(self, features, logits):
        return logits.amax(dim=1) + self.config.shift + self.state["count"]
"""


def unload_plugin():
    sys.modules.pop("own_plugin", None)
    METHODS.pop("scaled", None)
    SCORES.pop("shifted", None)


@pytest.fixture(autouse=True)
def restore_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    unload_plugin()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with `own_plugin.py`, and a run of its method and score."""
    root, (images, labels) = tmp_path_factory.mktemp("plugins"), load_digit_arrays(100)
    np.savez(root / "digits.npz", images=images, labels=labels % 4)
    write_images(root / "outliers", load_photo_crops(3, 8, 8))
    write_images(root / "new", images[:2])
    (root / "own_plugin.py").write_text(PLUGIN_SOURCE)
    flags = TINY_FLAGS | {"data": root / "digits.npz", "out": root / "run", "epochs": 1, "holdout_classes": 1}
    flags |= {"method": "scaled", "loss_scale": 0, "score": "shifted", "shift": -1000, "scores": ["maxlogit"]}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "path", list(sys.path))
        main(["train", "--plugin", str(root / "own_plugin.py"), *format_flags(flags)])
    unload_plugin()
    return root


def run_failing_command(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(list(map(str, arguments)))
    return " ".join(capsys.readouterr().err.split())


def test_train_applies_the_flags_of_a_plugin(root):
    scores, results = np.load(root / "run/scores.npz"), json.loads((root / "run/results.json").read_text())
    assert json.loads((root / "run/history.jsonl").read_text())["losses"] == {"loss": 0}
    assert scores["id/shifted"] == pytest.approx(scores["id/maxlogit"] - 1000 + results["images"]["train"])


def test_predict_restores_the_settings_and_state_of_a_plugin_score(root, monkeypatch, capsys):
    monkeypatch.chdir(root)
    main(["predict", "--plugin", "own_plugin", "run", "new", "--format", "jsonl"])
    image_count = json.loads((root / "run/results.json").read_text())["images"]["train"]
    assert json.loads(capsys.readouterr().out.splitlines()[0])["score"] == pytest.approx(image_count - 1000, abs=1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["predict", "run", "new"], "score shifted"),
        (["eval", "run"], "method scaled"),
        (["train", "--config", "run"], "method scaled"),
    ],
)
def test_commands_name_a_missing_plugin_without_importing_it(root, monkeypatch, capsys, arguments, expected):
    monkeypatch.chdir(root)
    monkeypatch.syspath_prepend(root)
    message = run_failing_command(capsys, *arguments)
    assert expected in message
    assert "--plugin own_plugin" in message
    assert "own_plugin" not in sys.modules


def test_eval_adds_a_plugin_score_and_keeps_its_settings(root, tmp_path):
    class Offset(Score):
        class Config:
            offset: float = 0.0

        def score(self, features, logits):
            return logits.amax(dim=1) + self.config.offset

    register_score("offset", Offset)
    run = shutil.copytree(root / "run", tmp_path / "run")
    main(["eval", str(run), "--plugin", str(root / "own_plugin.py"), "--scores", "offset", "--offset", "50"])
    evaluate_run(run, ood=root / "outliers", scores=["offset", "maxlogit"])
    scores = np.load(run / "scores.npz")
    assert scores["id/offset"] == pytest.approx(scores["id/maxlogit"] + 50)
    assert scores["outliers/offset"] == pytest.approx(scores["outliers/maxlogit"] + 50)
    with pytest.raises(UserError, match=r"--offset is 1.*with 50"):
        evaluate_run(run, scores="offset", offset=1)
    with pytest.raises(UserError, match="no keyword knn_k"):
        evaluate_run(run, knn_k=1)


def test_report_needs_no_plugin(root, capsys):
    main(["report", str(root / "run"), "--format", "csv"])
    assert "shifted" in capsys.readouterr().out


def test_detector_with_a_builtin_score_loads_without_the_method_plugin(root, tmp_path):
    flags = TINY_FLAGS | {"data": root / "digits.npz", "out": tmp_path, "max_steps": 1, "method": "scaled"}
    main(["train", "--plugin", str(root / "own_plugin.py"), *format_flags(flags)])
    unload_plugin()
    assert Detector.load(tmp_path).score_name == "msp"


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [
        ("absent_plugin", "there is no module absent_plugin"),
        ("absent_plugin.py", "there is no file"),
        ("broken_plugin", "broken_plugin.py:2: ZeroDivisionError"),
        ("json.py", "another module is already called json"),
    ],
)
def test_plugin_flag_explains_import_errors(tmp_path, monkeypatch, capsys, plugin, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken_plugin.py").write_text("\n1 / 0\n")
    (tmp_path / "json.py").touch()
    assert expected in run_failing_command(capsys, "train", "--plugin", plugin)


@pytest.mark.parametrize(("base", "name"), [(Jigsaw, "jigsaw"), (Baseline, "baseline"), (Cider, "cider")])
@pytest.mark.parametrize("data", ["photos", "cifar10"])
def test_register_method_gives_a_subclass_the_recipe_values_of_its_base(base, name, data):
    register_method("derived", type("Derived", (base,), {}))
    actual, expected = (resolve_settings(data=data, method=method, out="run") for method in ("derived", name))
    assert actual.as_flags() == expected.as_flags() | {"method": "derived"}


def test_register_method_adds_settings_and_defaults_to_those_of_the_base():
    @dataclass
    class ExtraConfig:
        norm: Literal["L1", "L2"] = "L1"
        levels: list[int] = field(default_factory=lambda: [1, 2])

    register_method("derived", config=ExtraConfig, score="energy", defaults={"epochs": 3})(type("A", (Jigsaw,), {}))
    settings = resolve_settings(data="photos", method="derived", norm="l2")
    config = settings.method_config
    assert (config.grid, config.norm, config.levels) == (4, "L2", (1, 2))
    assert (settings.evaluation.score, settings.training.epochs) == ("energy", 3)
    assert settings.size_dependent_names == ("batch_size", "trainable_blocks")


def test_register_score_names_a_bare_class_and_inherits_its_settings():
    @register_score
    class OwnNeighbor(NearestNeighbor):
        pass

    assert resolve_settings(data="cifar10", knn_k=7).score_configs["own_neighbor"].knn_k == 7


def test_settings_omit_unused_plugins():
    expected = resolve_settings(data="cifar10").as_flags()
    register_score("unused", type("Unused", (Energy,), {}), config=build_config_class(float, unused_weight=1.0))
    assert resolve_settings(data="cifar10").as_flags() == expected


def build_config_class(value_type, **defaults):
    return type("Config", (), {"__annotations__": dict.fromkeys(defaults, value_type), **defaults})


@pytest.mark.parametrize(
    ("name", "base", "config", "expected"),
    [
        ("jigsaw", Baseline, None, "already registered"),
        ("my method", Baseline, None, "cannot register the name"),
        ("own", Energy, None, "subclass of fastjig.Method"),
        ("own", Method, None, "must define compute_losses"),
        ("own", Baseline, build_config_class(float, lr=1.0), "collides with --lr of fastjig"),
        ("own", Baseline, build_config_class(int, knn_k=1), "collides with --knn-k of the score knn"),
        ("own", Baseline, build_config_class(str, grid="a"), "collides with --grid of the method jigsaw"),
        ("own", Baseline, build_config_class(bytes, blob=b""), "use bool, int, float"),
        ("own", Baseline, build_config_class(int, level=0.5), "--level takes int"),
        ("own", Baseline, type("Config", (), {"level": 1}), "no type annotation"),
    ],
)
def test_register_method_rejects_mistakes(name, base, config, expected):
    with pytest.raises(UserError, match=expected):
        register_method(name, type("Own", (base,), {}), config=config)


@pytest.mark.parametrize(
    ("losses", "expected"), [(None, "not None"), ({"a": 1.0}, "is a float"), (torch.ones(2), r"shape \(2,\)")]
)
def test_method_rejects_invalid_losses(losses, expected):
    method_class = type("Own", (Method,), {"compute_losses": lambda *_: losses})
    with pytest.raises(UserError, match=expected):
        method_class(Task(resolve_settings(data="cifar10"), None, None, "ab"))(None, None)


def test_score_rejects_a_result_of_the_wrong_shape():
    register_score("own", type("Own", (Score,), {"score": lambda self, features, logits: logits}))
    score = build_score("own", Network(Architecture("test_resnet", 32, 2)), 2)
    with pytest.raises(UserError, match=r"shape \(3,\), not shape \(3, 2\)"):
        score(Outputs(torch.zeros(3, 4), torch.zeros(3, 2)))


def test_score_rejects_a_fit_whose_result_would_not_be_stored():
    score_class = type("Own", (Energy,), {"fit": lambda self, training: setattr(self, "mean", 1.0)})
    with pytest.raises(UserError, match=r'self.state\["mean"\]'):
        score_class(None, 2, None).fit_state(None)
