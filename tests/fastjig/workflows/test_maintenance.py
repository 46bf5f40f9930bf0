"""What follows training: new test images, recalibration, another score, an added class and known outliers."""

import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from fastjig import Detector, UserError, calibrate, evaluate_run, fit, restore_threshold
from fastjig.cli.parser import main
from fastjig.config.fast_recipe import apply_dataset_size
from fastjig.config.resolver import load_finished_run, resolve_settings
from fastjig.data.run_data import RunData
from samples import load_digit_arrays, write_images

MODEL = {"model": "test_convnext", "pretrained": False, "image_size": 32, "mean": [0.3] * 3, "resize": "crop"}
FLAGS = {"keep": 0.8, "precision": "fp32", "compile": False}
IMAGES, LABELS = load_digit_arrays(1797)
CPU = torch.device("cpu")


def write_digits(directory, digits, start, stop):
    for digit in digits:
        write_images(directory / f"digit{digit}", IMAGES[digit == LABELS][start:stop])
    return directory


def predict_scores(run, images):
    return np.array([record["score"] for record in Detector.load(run).predict(images)])


def list_split_images(run, split_name):
    """Return the class directory and file name of each image in a split."""
    images = getattr(RunData(load_finished_run(run)[1], CPU).splits, split_name)
    return {tuple(images.get_path(index).split("/")[-2:]) for index in range(len(images))}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`run` is trained on `data`. `more` adds a class that sorts first, and `new` has other images."""
    root = tmp_path_factory.mktemp("maintenance")
    write_digits(root / "data", (2, 3, 4), 0, 40)
    write_digits(root / "more", (0, 2, 3, 4), 0, 40)
    write_digits(root / "new", (3, 4), 40, 60)
    write_digits(root / "nines", (9,), 20, 60)
    training = {"epochs": 10, "lr": 0.002, "batch_size": 16, "augment": False, "puzzle_share": 0}
    fit(data=root / "data", ood=root / "nines", scores="joint", out=root / "run", **training, **MODEL, **FLAGS)
    return root


@pytest.fixture
def run(root, tmp_path):
    return shutil.copytree(root / "run", tmp_path / "run")


@pytest.fixture
def file(root, tmp_path):
    return shutil.copyfile(root / "run/detector.safetensors", tmp_path / "shipped.safetensors")


@pytest.fixture
def file_without_fingerprints(file):
    detector = Detector.load(file)
    detector.image_hashes = {}
    detector.save(file)
    return file


def test_evaluate_run_measures_a_file_like_predict(root, file):
    results = evaluate_run(file, test_data=root / "new", ood=root / "nines", keep=0.5)
    detector = Detector.load(file)
    records, outliers = (detector.predict(root / name, keep=0.5) for name in ("new", "nines"))
    assert results["accuracy"] == np.mean([f"/{record['label']}/" in record["path"] for record in records])
    assert results["acceptance"] == np.mean([not record["unknown"] for record in records])
    assert results["ood_acceptance"] == {"nines": np.mean([not record["unknown"] for record in outliers])}
    expected_auroc = roc_auc_score([1] * 40 + [0] * 40, [record["score"] for record in records + outliers])
    assert results["ood"]["nines"]["joint"]["auroc"] == pytest.approx(expected_auroc)
    assert list(results["by_class"]) == ["digit3", "digit4"]


def test_eval_excludes_training_images_and_changes_no_file(root, run, tmp_path, capsys):
    before = {path: path.read_bytes() for path in run.iterdir()}
    main(["eval", str(run), "--test-data", str(root / "more"), "--out", str(tmp_path / "new.json")])
    results, counts = (
        json.loads((tmp_path / "new.json").read_text()),
        json.loads(before[run / "results.json"])["images"],
    )
    assert results["images"] == {"test": counts["test"] + counts["calibration"], "trained_on": counts["train"]}
    assert results["operating_point"]["acceptance"]["images"] == counts["test"]
    assert results["other_classes"] == ["digit0"]
    assert "other classes" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_evaluate_run_says_when_a_file_cannot_recognize_training_images(root, file_without_fingerprints, capsys):
    assert evaluate_run(file_without_fingerprints, test_data=root / "new")["images"]["trained_on"] is None
    assert "does not identify its training images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("test_data", "flags", "message"),
    [("nines", {}, "no image labeled with a class"), ("new", {"scores": "msp"}, "--scores"), (None, {}, "--test-data")],
)
def test_evaluate_run_refuses_unusable_test_data(root, file, test_data, flags, message):
    with pytest.raises(UserError, match=message):
        evaluate_run(file, test_data=test_data and root / test_data, **flags)


def test_calibrate_sets_the_threshold_of_a_file_without_its_training_images(root, file):
    counts = json.loads((root / "run/results.json").read_text())["images"]
    assert len(calibrate(file, root / "data").calibration_scores) == 120 - counts["train"]
    calibrate(file, root / "new", keep=0.9)
    assert Detector.load(file).threshold == pytest.approx(np.sort(predict_scores(file, root / "new"))[3], abs=1e-4)
    assert evaluate_run(file, test_data=root / "new")["acceptance"] is None


def test_restore_threshold_undoes_each_calibration_of_a_file(root, file):
    original_scores, original = predict_scores(file, root / "new"), Detector.load(file)
    first_threshold = calibrate(file, keep=0.5).threshold
    assert first_threshold == original.compute_threshold(0.5)
    assert calibrate(file, root / "new", score="energy").score_name == "energy"
    assert restore_threshold(file).threshold == first_threshold
    assert restore_threshold(file).threshold == original.threshold
    assert np.array_equal(predict_scores(file, root / "new"), original_scores)
    with pytest.raises(UserError, match="no earlier threshold"):
        restore_threshold(file)


def test_calibrate_refuses_a_fitted_score_for_a_file(root, file):
    with pytest.raises(UserError, match="give the run directory"):
        calibrate(file, root / "new", score="knn")


def test_calibrate_switches_to_the_score_of_a_run_trained_with_it(root, run, tmp_path):
    flags = MODEL | FLAGS | {"score": "knn", "scores": "knn", "epochs": 0, "weights": run}
    fit(data=root / "data", ood=root / "nines", out=tmp_path / "knn", **flags)
    main(["calibrate", str(run / "detector.safetensors"), "--score", "knn"])
    actual, expected = (json.loads((path / "results.json").read_text()) for path in (run, tmp_path / "knn"))
    for key in ("score", "threshold", "acceptance", "ood_acceptance"):
        assert actual[key] == pytest.approx(expected[key])
    assert predict_scores(run, root / "new") == pytest.approx(predict_scores(tmp_path / "knn", root / "new"))
    assert restore_threshold(run).score_name == "joint"
    assert predict_scores(run, root / "new") == pytest.approx(predict_scores(root / "run", root / "new"), abs=1e-4)
    assert json.loads((run / "results.json").read_text())["score"] == "joint"


def test_fit_matches_the_classes_of_weights_by_name(root, file, tmp_path):
    flags = FLAGS | {"lr": 0, "epochs": 1, "ood": []}
    actual, earlier = fit(data=root / "more", weights=file, out=tmp_path / "warm", **flags), Detector.load(file)
    assert actual.classes == ["digit0", *earlier.classes]
    assert actual.preprocessing == earlier.preprocessing
    images = torch.stack([earlier.transform(image) for image in IMAGES[:8]]).to(earlier.network.device)
    torch.testing.assert_close(actual.classifier(images)[:, 1:], earlier.classifier(images))


@pytest.mark.parametrize("stores_fingerprints", [True, False])
def test_fit_keeps_the_training_images_of_weights_out_of_the_other_splits(root, run, tmp_path, stores_fingerprints):
    if not stores_fingerprints:
        (run / "fingerprints.npz").unlink()
        detector = Detector.load(run)
        detector.image_hashes = {}
        detector.save(run / "detector.safetensors")
    fit(data=root / "more", weights=run, out=tmp_path / "warm", seed=5, epochs=1, **FLAGS)
    shutil.rmtree(run)
    for split_name in ("calibration", "test"):
        images = list_split_images(tmp_path / "warm", split_name)
        assert not images & list_split_images(root / "run", "train")
        assert {class_name for class_name, _ in images} == {"digit0", "digit2", "digit3", "digit4"}


def test_fit_removes_the_training_images_of_weights_from_a_test_directory(root, file, tmp_path):
    write_digits(tmp_path / "data/train", (2, 3, 4), 60, 80)
    shutil.copytree(root / "data", tmp_path / "data/test")
    fit(data=tmp_path / "data", weights=file, out=tmp_path / "warm", epochs=0, **FLAGS)
    expected = list_split_images(root / "run", "test") | list_split_images(root / "run", "calibration")
    assert list_split_images(tmp_path / "warm", "test") == expected
    assert evaluate_run(tmp_path / "warm", test_data=root / "data")["images"]["test"] == len(expected)


def test_fit_refuses_weights_whose_training_images_may_be_all_of_the_data(root, file_without_fingerprints, tmp_path):
    with pytest.raises(UserError, match="none is left to set the threshold"):
        fit(data=root / "more", weights=file_without_fingerprints, out=tmp_path / "warm", **FLAGS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"epochs": 0}, "train for at least one epoch"), ({"holdout_classes": 2}, "so they are not outliers")],
)
def test_fit_refuses_flags_that_contradict_weights(root, file, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        fit(data=root / "more", weights=file, out=tmp_path / "warm", **FLAGS | flags)


@pytest.mark.parametrize(
    ("classifier", "new_fraction", "expected"),
    [("discriminant", 1, 4), ("discriminant", 0.5, 2), ("discriminant", 0.15, 0), ("trained", 0.15, 1)],
)
def test_apply_dataset_size_scales_the_epochs_by_the_new_fraction(classifier, new_fraction, expected):
    settings = resolve_settings(data="photos", classifier=classifier)
    assert apply_dataset_size(settings, 250, new_fraction).training.epochs == expected


@pytest.mark.parametrize("classifier", ["trained", "discriminant"])
def test_fit_with_oe_data_detects_other_images_of_their_kind(root, file, tmp_path, classifier):
    outliers = write_digits(tmp_path / "outliers", (9,), 0, 12)
    flags = FLAGS | {
        "data": root / "data",
        "ood": root / "nines",
        "weights": file,
        "classifier": classifier,
        "epochs": 0,
    }
    scores = {}
    for name, oe_data in (("plain", None), ("exposed", outliers)):
        detector = fit(out=tmp_path / name, oe_data=oe_data, **flags)
        scores[name] = predict_scores(tmp_path / name, [root / "new", root / "nines"])
    is_known = [1] * 40 + [0] * 40
    assert roc_auc_score(is_known, scores["exposed"]) > roc_auc_score(is_known, scores["plain"])

    def compute_rows(paths):
        images = torch.stack([detector.transform(path) for path in paths]).to(detector.network.device)
        return normalize(detector.score.whiten(detector.network(images).features.double()).cpu().numpy())

    train = RunData(load_finished_run(tmp_path / "exposed")[1], CPU).splits.train
    rows = compute_rows([*map(train.get_path, range(len(train))), *outliers.glob("*/*")])
    regression = Ridge(0.3, fit_intercept=False).fit(rows, [0] * len(train) + [1] * 12)
    test_paths = [path for name in ("new", "nines") for path in sorted(root.glob(f"{name}/*/*"))]
    similarities, plain = regression.predict(compute_rows(test_paths)).clip(0), scores["plain"]
    expected = plain - 8 * similarities if classifier == "trained" else plain * np.exp(-2 * similarities)
    assert scores["exposed"] == pytest.approx(expected, abs=0.02)


def test_fit_refuses_oe_data_with_a_score_that_ignores_it(root, tmp_path):
    with pytest.raises(UserError, match="--oe-data has no effect with --score msp"):
        fit(data=root / "data", oe_data=root / "nines", score="msp", out=tmp_path, **MODEL)
