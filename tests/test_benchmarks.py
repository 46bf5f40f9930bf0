"""The benchmarks run, and compare equivalent implementations. No test asserts a duration."""

import json

import numpy as np
import pytest
import torch

import fingerprints
import prediction
import recipes
import scaling
import stock_data
import tables
import throughput
from fastjig import Detector
from fastjig.config.resolver import resolve_settings
from fastjig.methods.base import Task, get_method_class
from fastjig.models.factory import build_network
from fastjig.models.network import Architecture
from fastjig_pipelines.sampling.sampler import Sampler
from samples import REPOSITORY_ROOT, TINY_FLAGS, format_flags, load_photo_crops, run_python, write_images
from stock_losses import StockModelWithLoss


def test_throughput_prints_table_7_and_writes_json(tmp_path):
    flags = ["--methods", "jigsaw", "--image-size", 32, "--batch-size", 8, "--steps", 3, "--no-stock", "--no-compile"]
    output = run_python(REPOSITORY_ROOT / "bench/throughput.py", *flags, "--json", tmp_path / "out.json").stdout
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert "57.40" in output
    assert "random pixels" in output
    assert f"{row['epoch_seconds']:.2f}" in output
    assert row["epoch_seconds"] == pytest.approx(row["step_seconds"]["mean"] * 50_000 / 8)


def test_stock_versions_produce_the_same_views():
    settings, views = resolve_settings(data="cifar100", image_size=50), []
    for as_uint8 in (False, True):
        torch.manual_seed(0)
        views.append(
            torch.stack(stock_data.ViewDataset(load_photo_crops(1, 32, 32), np.zeros(1), settings, as_uint8)[0][0])
        )
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (settings.data.mean, settings.data.std))
    torch.testing.assert_close(views[0][..., :48, :48], ((views[1] / 255 - mean) / std)[..., :48, :48])
    assert (views[0][1, :, 48:] == 0).all()


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("method", throughput.METHODS)
def test_stock_losses_equal_fastjig_losses(method, tuned):
    model = "resnet18" if method == "tagfog" else "test_vit"
    settings = resolve_settings(
        data="cifar100", method=method, model=model, image_size=32, anchors="random", pretrained=False
    )
    stock, labels, method_class = (
        StockModelWithLoss(settings, 3, tuned),
        torch.tensor([0, 2, 1, 2]),
        get_method_class(method),
    )
    network = build_network(settings, "abc", method_class.count_extra_classes(settings), method_class.head)
    objective = method_class(Task(settings, network, Sampler(labels.numpy(), 3, None, None, 32, 4, 0), "abc"))
    objective.begin_epoch(settings.training.epochs - 1)
    stock.load_state_dict(network.state_dict() | objective.state_dict(), strict=False)
    images = torch.randn(4 if method in ("baseline", "vos") else 8, 3, 32, 32)
    loss, features = stock(images, labels)
    torch.testing.assert_close(loss, sum(objective.compute_losses(network(images), labels).values()))
    stock.after_step(features, labels)


def test_tables_trains_each_run_once_and_prints_the_report(digits, tmp_path, capsys, monkeypatch):
    flags = {key: value for key, value in TINY_FLAGS.items() if key != "recipe"} | {
        "max_steps": 1,
        "holdout_classes": 2,
    }
    arguments = [
        "tables.py",
        "paper1-methods",
        "--seeds",
        "0",
        "1",
        *format_flags(flags | {"data": digits, "out": tmp_path}),
    ]
    monkeypatch.setattr("sys.argv", [*arguments, "--scores", "msp", "--format", "csv"])
    tables.main()
    first_output = capsys.readouterr().out
    assert {tuple(line.split(",")[0:5:4]) for line in first_output.splitlines()[1:]} == {
        (name, "2") for name in throughput.PUBLISHED_COSTS
    }
    monkeypatch.setattr("fastjig.training.trainer.Trainer.train", None)
    tables.main()
    assert capsys.readouterr().out == first_output


def test_recipes_reports_the_results_of_its_runs(digits, scenes, tmp_path, monkeypatch):
    flags = {key: value for key, value in TINY_FLAGS.items() if key != "recipe"} | {
        "max_steps": 1,
        "holdout_classes": 2,
    }
    flags |= {"data": digits, "far": scenes, "out": tmp_path, "json": tmp_path / "study.json", "altered": True}
    flags |= {"only": ["fast", "paper-baseline"], "seeds": 0, "scores": "energy"}
    monkeypatch.setattr("sys.argv", ["recipes.py", *format_flags(flags)])
    recipes.main()
    for name, summary in json.loads((tmp_path / "study.json").read_text())["recipes"].items():
        results = json.loads((tmp_path / f"digits-{name}-0/results.json").read_text())
        expected = results["ood"]["scenes"]["joint" if name == "fast" else "msp"]
        assert summary["own"]["far FPR95"] == pytest.approx([expected["fpr95"]])
        assert summary["accepted"]["unaltered"] == pytest.approx([results["acceptance"]])


@pytest.mark.parametrize("table", tables.TABLES)
def test_tables_have_valid_and_distinct_runs(table):
    runs = [resolve_settings(data="cifar100", **flags) for flags in tables.TABLES[table]]
    distinct_flags = {json.dumps(settings.as_flags(), sort_keys=True) for settings in runs}
    assert len(distinct_flags) >= len(runs) - 1  # two sweeps both include the defaults


def test_fingerprints_counts_merged_images_and_groups(tmp_path, monkeypatch, capsys):
    np.savez(tmp_path / "photos.npz", images=load_photo_crops(3, 96, 96)[[0, 1, 2, 2]])
    monkeypatch.setattr("sys.argv", ["fingerprints.py", str(tmp_path / "photos.npz"), "--synthetic", "400"])
    fingerprints.main()
    lines = capsys.readouterr().out.splitlines()
    assert lines[2] == "|photos|4|2|4|0|0|0|0|0|0|0|0|"
    assert lines[-1].endswith("|101|101|")


def test_prediction_loop_computes_the_detectors_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    monkeypatch.setattr(prediction, "DataLoader", lambda *arguments, **_: torch.utils.data.DataLoader(*arguments))
    write_images(tmp_path / "photos", load_photo_crops(9, 32, 32))
    prediction.save_detector(Architecture("test_vit", 32, prediction.CLASS_COUNT), tmp_path / "detector.safetensors")
    detector = Detector.load(tmp_path / "detector.safetensors")
    records = detector.predict(tmp_path / "photos")
    predict, _ = prediction.build_plain_loop(detector, detector.network.device)
    actual = predict([record["path"] for record in records]).tolist()
    assert actual == pytest.approx([record["score"] for record in records], rel=1e-4)


def test_model_communication_seconds_matches_a_hand_computed_ring():
    traffic = scaling.Traffic(collective_count=2, reduced_bytes=8_000_000, gathered_bytes_per_item=1000)
    # 40 µs of latency, and 7/8 of 16 + 1.024 MB at 200 GB/s.
    assert scaling.model_communication_seconds(traffic, 8) == pytest.approx(40e-6 + 74.48e-6)
