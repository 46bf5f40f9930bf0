"""The command line's import of torch and timm, in a new process."""

import json
import subprocess
import sys

import pytest

from fastjig import Detector
from fastjig.inference.runner import Preprocessing
from fastjig.models.network import Architecture, Network
from fastjig.scores.base import build_score
from fastjig_pipelines.canvas import Canvas
from samples import load_photo_crops, write_images

PROGRAM = """
import gc, sys
from fastjig.cli.parser import main
main(sys.argv[1:])
assert gc.isenabled()
assert not {"torch._dynamo", "accelerate", "sympy"} & sys.modules.keys()

import torch.nn.attention.flex_attention, torch._dynamo.utils, torchvision
assert sys.modules["torchvision.ops.roi_align"].is_compile_supported("cpu")
assert torch.compiler.disable.__module__ == "torch.compiler"
"""


def test_predict_imports_no_compiler_and_leaves_it_importable(tmp_path):
    write_images(tmp_path / "photos", load_photo_crops(2, 40, 50))
    network = Network(Architecture("test_vit", 32, 3))
    preprocessing = Preprocessing(Canvas(32, 32), 32, (0.5,) * 3, (0.25,) * 3)
    detector = Detector(network, preprocessing, ["a", "b", "c"], "msp", build_score("msp", network, 3), 0)
    detector.save(run := tmp_path / "detector.safetensors")
    command = [sys.executable, "-c", PROGRAM, "predict", run, tmp_path / "photos", "--format", "jsonl"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    actual = [json.loads(line)["score"] for line in process.stdout.splitlines()]
    assert actual == pytest.approx([record["score"] for record in Detector.load(run).predict(tmp_path / "photos")])
