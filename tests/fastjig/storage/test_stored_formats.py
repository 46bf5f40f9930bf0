"""Files written by fastjig 0.1.0 (tests/fixtures/v1) predict, resume, evaluate, calibrate, report and export."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import fixture_models  # noqa: F401
from fastjig import Detector, UserError, calibrate, evaluate_run, fit
from fastjig.cli.parser import main
from fastjig.config.resolver import resolve_settings
from fastjig.methods.base import get_method_class
from fastjig_pipelines.canvas import Canvas
from fastjig_pipelines.sampling.sampler import Sampler, Shard
from samples import REPOSITORY_ROOT, format_flags

FIXTURES = REPOSITORY_ROOT / "tests/fixtures/v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A writable copy of the fixtures, as the working directory."""
    root = shutil.copytree(FIXTURES, tmp_path.resolve() / "v1")
    for path in root.rglob("*.json"):
        path.write_text(path.read_text().replace("/FIXTURE_ROOT", str(root)))
    shutil.unpack_archive(root / "packed.zip", root)
    monkeypatch.chdir(root)
    return root


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def assert_predictions(detector, expected):
    actual = detector.predict(FIXTURES / "probes")
    assert [record["score"] for record in actual] == pytest.approx([record["score"] for record in expected], 1e-3, 1e-4)
    assert [record["label"] for record in actual] == [record["label"] for record in expected]
    assert [record["unknown"] for record in actual] == [record["unknown"] for record in expected]


@pytest.mark.parametrize("score", EXPECTED["detectors"])
def test_detector_of_each_score_predicts_the_same(score):
    assert_predictions(Detector.load(FIXTURES / f"detectors/{score}.safetensors", "cpu"), EXPECTED["detectors"][score])


@pytest.mark.parametrize("name", EXPECTED["completed"])
def test_finished_run_predicts_the_same(name):
    assert_predictions(Detector.load(FIXTURES / "completed" / name, "cpu"), EXPECTED["completed"][name]["predictions"])


@pytest.mark.parametrize("name", EXPECTED["completed"])
def test_train_recognizes_a_finished_run_and_changes_nothing(name, root, capsys):
    run_directory = root / "completed" / name
    before = {path: path.read_bytes() for path in run_directory.glob("[!.]*")}
    main(["train", *format_flags(EXPECTED["completed"][name]["flags"] | {"out": run_directory})])
    assert "already finished" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run_directory.glob("[!.]*")} == before


@pytest.mark.parametrize("name", EXPECTED["interrupted"])
def test_interrupted_run_resumes_to_the_same_weights(name, root, capsys):
    expected, run_directory = EXPECTED["interrupted"][name], root / "interrupted" / name
    fit(out=run_directory, **expected["flags"])
    assert "Resuming after step" in capsys.readouterr().err
    actual_weights, expected_weights = (
        {key: tensor for key, tensor in load_file(file).items() if key.startswith(("model.", "head."))}
        for file in (run_directory / "detector.safetensors", root / f"uninterrupted/{name}.safetensors")
    )
    torch.testing.assert_close(actual_weights, expected_weights, atol=1e-4, rtol=1e-3)
    assert read_results(run_directory)["images"]["train"] == expected["images"]["train"]
    assert load_file(run_directory / "checkpoint.safetensors").keys() >= (
        load_file(FIXTURES / "interrupted" / name / "checkpoint.safetensors").keys()
    )


def test_evaluate_run_adds_the_same_metrics(root):
    actual = evaluate_run(root / "completed/finished", scores=["maxlogit", "react"])["ood"]["outliers"]
    expected = EXPECTED["completed"]["finished"]["evaluation"]["outliers"]
    assert actual == {score: pytest.approx(metrics) for score, metrics in expected.items()}


def test_calibrate_sets_the_same_threshold(root):
    run_directory = root / "completed/finished"
    calibrate(run_directory, "probes", keep=0.7)
    expected = EXPECTED["completed"]["finished"]["calibrated_threshold"]
    assert Detector.load(run_directory).threshold == pytest.approx(expected, rel=1e-3)
    assert read_results(run_directory)["threshold"] == pytest.approx(expected, rel=1e-3)


def test_report_shows_the_stored_metrics(root, capsys):
    main(["report", "completed", "--format", "csv"])
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    expected = [read_results(path)["ood"]["outliers"]["msp"]["auroc"] for path in sorted(root.glob("completed/*"))]
    assert [float(row["auroc"]) for row in rows if row["score"] == "msp"] == pytest.approx(expected)


def test_report_writes_html(root):
    main(["report", "completed/finished", "--format", "html", "--out", "report.html"])
    assert "<h3>outliers, matched protocol</h3>" in (root / "report.html").read_text()


def test_export_gives_the_same_scores(root):
    main(["export", "completed/finished", "--onnx", "detector.onnx"])
    images = [Image.open(path).resize((16, 16), Image.BILINEAR) for path in sorted(root.glob("probes/*"))]
    scores = onnxruntime.InferenceSession("detector.onnx").run(["score"], {"images": np.stack(images)})[0]
    expected = [record["score"] for record in EXPECTED["completed"]["finished"]["predictions"]]
    # Pillow and torch round a resized pixel differently.
    assert scores == pytest.approx(expected, abs=0.02 * np.std(expected))


def test_detector_without_its_config_keeps_its_stored_preprocessing(root):
    detector = Detector.load(shutil.copy("completed/cropped/detector.safetensors", root))
    assert not detector.preprocessing.canvas.crop
    assert detector.preprocessing.mean == (0.485, 0.456, 0.406)


def test_detector_gets_its_crop_from_the_config_alone_and_saves_it(root):
    (root / "completed/cropped/results.json").unlink()
    Detector.load("completed/cropped/detector.safetensors").save("saved.safetensors")
    assert_predictions(Detector.load("saved.safetensors"), EXPECTED["completed"]["cropped"]["predictions"])


def test_detector_whose_second_half_is_zeroed_is_refused(root):
    content = (path := root / "completed/finished/detector.safetensors").read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match="is damaged"):
        Detector.load(path)


def test_evaluate_run_ignores_the_scores_of_a_killed_evaluation(root):
    path = root / "completed/finished/scores.npz"
    np.savez(path, **np.load(path), **{"probes/joint": np.full(8, -1e9)})
    evaluate_run(path.parent, ood="probes")
    expected = [record["score"] for record in EXPECTED["completed"]["finished"]["predictions"]]
    assert np.load(path)["probes/joint"] == pytest.approx(expected, rel=1e-3)


def test_train_names_a_renamed_class(root):
    (root / "photos/red").rename(root / "photos/ruby")
    with pytest.raises(UserError, match="removed: red; added: ruby"):
        fit(out="completed/finished", **EXPECTED["completed"]["finished"]["flags"])


def test_train_names_a_flag_that_is_no_longer_given(root):
    with pytest.raises(UserError, match=r"--resize is squash, but config\.json has crop"):
        fit(out="completed/cropped", **EXPECTED["completed"]["cropped"]["flags"] | {"resize": None})


def test_config_from_a_gpu_demands_nothing_of_that_machine(root):
    config = json.loads((path := root / "completed/finished/config.json").read_text())
    path.write_text(json.dumps(config | {"precision": "bf16", "pipeline": "dali", "compile": True}))
    settings = resolve_settings(path)
    assert (settings.runtime.precision, settings.runtime.pipeline, settings.runtime.compile) == ("auto", "auto", None)


def test_packed_directory_trains_a_new_run(root):
    detector = fit(out=root / "new", keep=0.5, **EXPECTED["completed"]["from_packed"]["flags"])
    assert detector.classes == ["blue", "green", "red"]


@pytest.mark.parametrize("name", EXPECTED["view_plans"])
def test_sampler_generates_the_same_view_tables(name):
    """The labels in `rng` calls seed these tables, so they are part of the format."""
    migrated_flags = {"puzzle_type": "permutation"} if name == "fast" else {}
    settings = resolve_settings(data="cifar10", **EXPECTED["view_plans"][name], **migrated_flags)
    plan = get_method_class(settings.method).build_view_plan(settings)
    sampler = Sampler(np.arange(12) % 3, 3, plan, Canvas(20, 24), 16, 5, 7, Shard(), 9 * plan.needs_outliers)
    actual = np.concatenate([table for epoch in (0, 1) for table in sampler.generate_tables(epoch)])
    np.testing.assert_allclose(actual, np.load(FIXTURES / "view_tables.npz")[name], rtol=1e-6, atol=1e-6)
