"""Complete runs, through `fit`."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torchvision.transforms import functional as tv

from fastjig import Detector, UserError, fit
from fastjig.config.registry import METHODS
from fastjig.storage.run_directory import RunDirectory
from fastjig.training.trainer import Trainer
from samples import (
    TINY_FLAGS,
    assert_same_weights,
    get_method_flags,
    load_digit_arrays,
    load_photo_crops,
    read_history,
    write_images,
)

pytestmark = pytest.mark.usefixtures("on_cpu")


def read_json(path):
    return json.loads(path.read_text())


def inject_fault(monkeypatch, at_epoch, action):
    original = Trainer.train_epoch

    def train_epoch(trainer, epoch, first_step):
        for size in original(trainer, epoch, first_step):
            yield size
            if epoch == at_epoch:
                action(trainer)

    monkeypatch.setattr(Trainer, "train_epoch", train_epoch)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    images, labels = load_digit_arrays(900)
    np.savez(
        directory / "digits.npz", images=images[:700], labels=labels[:700], x_test=images[700:], y_test=labels[700:]
    )
    write_images(directory / "photos", load_photo_crops(30, 40, 50))
    flags = TINY_FLAGS | {"model": "resnet10t", "image_size": 24, "epochs": 3, "lr": 0.02, "augment": False}
    flags["scores"] = ["msp", "energy", "odin"]
    fit(data=directory / "digits.npz", ood=directory / "photos", out=directory / "out", **flags)
    return directory / "out"


def test_fit_writes_the_run_directory(run):
    config, results, history = read_json(run / "config.json"), read_json(run / "results.json"), read_history(run)
    assert (config["format_version"], config["method"], config["runtime"]["pipeline"]) == (2, "jigsaw", "resident")
    assert config["runtime"]["precision"] != "auto"
    assert config["versions"]["torch"] in torch.__version__
    assert config["hardware"]
    assert [line["learning_rate"] for line in history] == pytest.approx([0.02, 0.02, 0.002])
    assert history[-1]["loss"] == pytest.approx(
        history[-1]["losses"]["cross_entropy"] + history[-1]["losses"]["penalty"]
    )
    assert history[0]["images_per_second"] * history[0]["seconds"] == pytest.approx(results["images"]["train"])
    assert results["accuracy"] > 0.7
    assert results["protocol"] == "matched"
    assert results["ood"]["photos"]["thresholded_norm"]["auroc"] > 0.8
    with np.load(run / "scores.npz") as scores:
        for name in ("thresholded_norm", "msp", "energy", "odin"):
            values = np.concatenate([scores[f"id/{name}"], scores[f"photos/{name}"]])
            assert results["ood"]["photos"][name]["auroc"] == pytest.approx(roc_auc_score(np.arange(230) < 200, values))


def test_predict_reproduces_the_evaluation(run):
    images, labels = (array[700:] for array in load_digit_arrays(900))
    detector, results = Detector.load(run), read_json(run / "results.json")
    id_records, outliers = detector.predict(list(images)), detector.predict(run.parent / "photos")
    with np.load(run / "scores.npz") as scores:
        for name, records in (("id", id_records), ("photos", outliers)):
            assert [record["score"] for record in records] == pytest.approx(
                scores[f"{name}/thresholded_norm"], abs=1e-3
            )
    assert (
        np.mean([record["label"] == str(label) for record, label in zip(id_records, labels, strict=True)])
        == results["accuracy"]
    )
    assert np.mean([not record["unknown"] for record in id_records]) == pytest.approx(results["acceptance"])


def test_predict_accepts_every_image_type(run, tmp_path):
    pixels = load_photo_crops(1, 30, 40)[0]
    (path,) = write_images(tmp_path, [pixels])
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    detector = Detector.load(shutil.copy(run / "detector.safetensors", tmp_path / "alone.safetensors"))
    records = detector.predict([path, str(path), Image.open(path), pixels, tensor, tensor / 255, tensor[None]])
    assert [record["path"] for record in records] == [str(path)] * 2 + [None] * 5
    assert [record["score"] for record in records] == pytest.approx([detector.predict(path)[0]["score"]] * 7, abs=1e-3)


def test_predict_continues_after_an_unreadable_image(run, tmp_path):
    detector = Detector.load(run)
    unreadable, readable = detector.predict([tmp_path / "missing.png", Image.new("RGB", (9, 9))])
    assert "missing.png" in unreadable["error"]
    assert unreadable["unknown"]
    assert readable["label"] in detector.classes
    assert "error" in detector.predict([3])[0]
    assert detector.predict([]) == []


def test_detector_load_rejects_other_files(run, tmp_path):
    torch.save({"weights": 1}, tmp_path / "pickle.safetensors")
    causes = {
        tmp_path: "no detector",
        tmp_path / "pickle.safetensors": "damaged",
        run / "checkpoint.safetensors": "not a",
    }
    for path, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            Detector.load(path)


def test_fit_reproduces_a_run_from_its_config(digits, tmp_path):
    fit(data=digits, out=tmp_path / "first", seed=5, **TINY_FLAGS)
    fit(config=tmp_path / "first/config.json", out=tmp_path / "second")
    assert_same_weights(tmp_path / "first", tmp_path / "second")


@pytest.mark.parametrize("protocol", ["matched", "published"])
def test_protocol_matches_pillow_and_plain_timm(digits, tmp_path, protocol):
    paths = write_images(tmp_path / "sharp", load_photo_crops(6, 90, 120))
    out = tmp_path / "out"
    fit(data=digits, ood=[tmp_path / "sharp"], protocol=protocol, out=out, max_steps=3, scores="energy", **TINY_FLAGS)
    model = timm.create_model("test_vit", num_classes=10, img_size=32).eval()
    weights = load_file(out / "detector.safetensors")
    model.load_state_dict({name[6:]: value for name, value in weights.items() if name.startswith("model.")})

    def compute_energies(sizes):
        images = [Image.open(path) for path in paths]
        for size in sizes:
            images = [tv.resize(image, [size, size]) for image in images]
        batch = tv.normalize(torch.stack(list(map(tv.to_tensor, images))), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        return model(batch).logsumexp(dim=1).detach().numpy()

    expected = {"matched": compute_energies([8, 32]), "published": compute_energies([32])}
    with np.load(out / "scores.npz") as scores:
        errors = {name: np.abs(scores["sharp/energy"] - values).max() for name, values in expected.items()}
    assert errors.pop(protocol) < min(2e-3, *(error / 3 for error in errors.values()))
    assert read_json(out / "results.json")["protocol"] == protocol
    assert read_history(out)[-1]["step"] == 3


def test_paper_recipe_reports_no_acceptance_and_names_missing_datasets(tmp_path):
    images, labels = load_digit_arrays(100)
    for directory, prefix in (("mnist", "train"), ("mnist", "t10k"), ("kmnist", "t10k")):
        (tmp_path / directory).mkdir(exist_ok=True)
        for kind, array in (("images-idx3", images), ("labels-idx1", labels.astype(np.uint8))):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (tmp_path / directory / f"{prefix}-{kind}-ubyte").write_bytes(header + array.tobytes())
    fit(data="mnist", method="baseline", data_root=tmp_path, out=tmp_path / "out", **TINY_FLAGS | {"reserve": False})
    results = read_json(tmp_path / "out/results.json")
    assert (list(results["ood"]), list(results["missing_ood"])) == (["kmnist"], ["fashionmnist"])
    assert results["acceptance"] is None
    assert results["images"]["train"] == 100
    with pytest.raises(UserError, match="could not download"):
        fit(data="mnist", ood="fashionmnist", data_root=tmp_path, out=tmp_path / "other", **TINY_FLAGS)


def test_fit_resumes_to_the_same_weights_after_an_exception(digits, tmp_path, monkeypatch):
    flags = TINY_FLAGS | {"data": digits, "epochs": 3, "model": "test_resnet"}
    fit(out=tmp_path / "uninterrupted", **flags)

    def interrupt(trainer):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_fault(patch, 1, interrupt)
        fit(out=tmp_path / "resumed", **flags)
    first_history = read_history(tmp_path / "resumed")
    fit(out=tmp_path / "resumed", **flags)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert read_history(tmp_path / "resumed")[:1] == first_history
    assert len(read_history(tmp_path / "resumed")) == 3


def test_fit_stops_at_a_non_finite_loss_and_keeps_the_checkpoint(digits, tmp_path, monkeypatch):
    inject_fault(monkeypatch, 1, lambda trainer: trainer.network.model.head.bias.data.fill_(torch.nan))
    with pytest.raises(UserError, match=r"diverged in epoch 2: .* nan\. The checkpoint of epoch 1 is kept"):
        fit(data=digits, out=tmp_path, **TINY_FLAGS)
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "checkpoint.safetensors").values())
    assert len(read_history(tmp_path)) == 1
    assert not (tmp_path / "detector.safetensors").exists()


def test_fit_restarts_a_run_that_diverged_before_its_first_checkpoint(digits, tmp_path):
    with pytest.raises(UserError, match="lower --lr"):
        fit(data=digits, out=tmp_path, lr=1e30, **TINY_FLAGS)
    fit(data=digits, out=tmp_path, max_steps=1, **TINY_FLAGS)
    assert read_json(tmp_path / "config.json")["lr"] == 0.003


def test_fit_overwrites_nothing_in_a_run_directory(tmp_path):
    images, labels = load_digit_arrays(100)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    flags, out = TINY_FLAGS | {"data": tmp_path / "data.npz"}, tmp_path / "out"
    fit(out=out, **flags)
    before = {path: path.read_bytes() for path in out.glob("[!.]*")}
    fit(out=out, **flags)
    with pytest.raises(UserError, match=r"--lr is 0\.1, but config\.json has 0\.003"):
        fit(out=out, lr=0.1, **flags)
    with RunDirectory(out).acquire_lock(), pytest.raises(UserError, match="another run is using"):
        fit(out=out, **flags)
    np.savez(tmp_path / "data.npz", images=255 - images, labels=labels)
    with pytest.raises(UserError, match="have changed"):
        fit(out=out, **flags)
    assert {path: path.read_bytes() for path in out.glob("[!.]*")} == before

    (tmp_path / "config.json").write_text('{"someone": "else"}')
    with pytest.raises(UserError, match="would overwrite"):
        fit(out=tmp_path, **flags)


def test_fit_names_all_unreadable_files_before_the_first_step(tmp_path):
    images = load_photo_crops(30, 12, 12)
    paths = [
        write_images(tmp_path / directory, images[index::3])
        for index, directory in enumerate(("data/a", "data/b", "outliers"))
    ]
    unreadable = [paths[0][1], paths[1][7], paths[2][0]]
    unreadable[0].write_bytes(b"")
    unreadable[1].unlink()
    unreadable[1].symlink_to("nowhere")
    unreadable[2].write_text("text")
    with pytest.raises(UserError) as error:
        fit(data=tmp_path / "data", ood=tmp_path / "outliers", out=tmp_path / "out", **TINY_FLAGS)
    assert all(str(path) in str(error.value) for path in unreadable)
    assert not (tmp_path / "out/history.jsonl").exists()


@pytest.mark.parametrize("method", METHODS)
def test_method_learns_and_its_detector_reproduces_the_evaluation(method, digits, scenes, tmp_path):
    flags = get_method_flags(method, scenes) | {"model": "test_resnet", "image_size": 32, "epochs": 6, "lr": 0.05}
    detector = fit(data=digits, out=tmp_path, holdout_classes=2, augment=False, precision="fp32", **flags)
    results, history = read_json(tmp_path / "results.json"), read_history(tmp_path)
    assert results["accuracy"] > 0.5
    assert history[-1]["loss"] < history[0]["loss"]
    assert ("uncertainty" in history[-1]["losses"]) == (method == "vos")
    images, labels = load_digit_arrays(600)
    records = detector.predict(list(images[np.isin(labels.astype(str), results["holdout_classes"])]))
    with np.load(tmp_path / "scores.npz") as scores:
        expected = scores[f"holdout/{METHODS[method].score}"]
    assert [record["score"] for record in records] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("pipeline", ["torch", "dali", "ffcv"])
def test_pipeline_trains_the_same_weights_as_the_resident_one(pipeline, digits, scenes, tmp_path):
    flags = get_method_flags("cnc", scenes) | {"data": digits, "max_steps": 4, "data_root": tmp_path}
    for name in ("resident", pipeline):
        fit(out=tmp_path / name, pipeline=name, **flags)
    assert read_json(tmp_path / pipeline / "config.json")["pipeline"] == pipeline
    assert_same_weights(tmp_path / "resident", tmp_path / pipeline, atol=1e-4)


def test_tracker_receives_each_epoch(digits, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit(data=digits, out=tmp_path, log_with="tensorboard", **TINY_FLAGS)
    logged = EventAccumulator(str(tmp_path / "fastjig")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in read_history(tmp_path)])
