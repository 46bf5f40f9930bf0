"""No workflow mixes host and device tensors in a way that CUDA rejects."""

import numpy as np
import pytest
import torch

from fastjig import Detector, audit, calibrate, evaluate_run, fit
from fastjig.config.registry import METHODS, SCORES
from samples import get_method_flags, load_digit_arrays, load_photo_crops
from simulated_device import DEVICE, simulate_device


@pytest.fixture
def simulation():
    with simulate_device() as mode:
        yield mode


@pytest.fixture
def fit_on_device(digits, scenes, tmp_path, simulation):
    """Return a function that trains for one epoch on `DEVICE`, and returns the detector."""
    np.savez(outliers := tmp_path / "outliers.npz", images=load_photo_crops(20, 20, 20)[:, ::-1, :, ::-1])

    def fit_one_epoch(method, name="run", **flags):
        flags = get_method_flags(method, outliers) | {"epochs": 1, "batch_size": 128} | flags
        if method == "discriminant":
            flags["oe_data"] = outliers
        detector = fit(data=digits, ood=scenes, out=tmp_path / name, quiet=True, **flags)
        assert detector.network.device == DEVICE
        return detector

    return fit_one_epoch


@pytest.mark.parametrize(
    ("operation", "is_rejected"),
    [
        (lambda device, host: device + host, True),
        (lambda device, host: device[1:] * host[1:], True),
        (lambda device, host: torch.stack([device[0], host[0]]), True),
        (lambda device, host: host[device > 0], True),
        (lambda device, host: device.__setitem__([0, 1], host[:2]), True),
        (lambda device, host: device.numpy(), True),
        (lambda device, host: np.asarray(device), True),
        (lambda device, host: device.long() @ device.long(), True),
        (lambda device, host: device + host.sum(), False),
        (lambda device, host: device[host > 0] + device, False),
        (lambda device, host: host.to(device) + device, False),
        (lambda device, host: (device.cpu() + host).numpy(), False),
        (lambda device, host: host.copy_(device).numpy(), False),
        (lambda device, host: device.numpy(force=True), False),
    ],
)
def test_simulation_records_what_cuda_rejects(operation, is_rejected, simulation):
    operation(torch.ones(3, device=DEVICE), torch.ones(3))
    assert bool(simulation.violations) == is_rejected


@pytest.mark.parametrize("method", [*METHODS, "fast"])
def test_fit_keeps_tensors_on_one_device(method, fit_on_device, simulation):
    fit_on_device(method)
    assert simulation.violations == set()


def test_scores_keep_tensors_on_one_device(fit_on_device, tmp_path, simulation):
    fit_on_device("cnc", model="test_resnet")
    results = evaluate_run(tmp_path / "run", scores=["all"], quiet=True)
    assert {*results["ood"]["scenes"], "distance_ratio"} == set(SCORES)  # the next test runs that score
    assert simulation.violations == set()


def test_maintenance_keeps_tensors_on_one_device(fit_on_device, tmp_path, simulation):
    fit_on_device("discriminant", "first")
    fit_on_device("discriminant", "second", weights=tmp_path / "first")
    calibrate(tmp_path / "second", score="joint", quiet=True)
    Detector.load(tmp_path / "second").predict(list(load_digit_arrays(3)[0]), top_k=2)
    audit(load_digit_arrays(150), model="test_vit", pretrained=False, image_size=32, quiet=True)
    assert simulation.violations == set()


def test_classifier_returns_outputs_on_the_device_of_its_input(fit_on_device, simulation):
    detector = fit_on_device("baseline")
    model, image = detector.classifier, detector.transform(load_digit_arrays(1)[0][0])[None]
    for inputs in (image, image.to(DEVICE)):
        outputs = model(inputs), model.features(inputs), *model(inputs, return_feature=True)
        assert {output.device for output in outputs} == {inputs.device}
    assert simulation.violations == set()
