"""The settings that all methods share, one dataclass for each concern.

The defaults are the Jigsaw paper's for CIFAR. `recipes` overrides them for other papers and datasets.
"""

import math
from dataclasses import dataclass
from typing import Literal

from fastjig.config.registry import METHODS, SCORES
from fastjig.config.specs import define_setting
from fastjig.config.suites import SUITE_NAMES
from fastjig_pipelines.errors import UserError


@dataclass(frozen=True)
class RunConfig:
    method: str = define_setting("jigsaw", "the training objective", choices=METHODS.keys)
    recipe: Literal["paper", "paper1", "paper2", "fast"] = define_setting(
        "paper", "the preset that supplies the defaults; default: paper on the papers' datasets, else fast"
    )
    out: str = define_setting("", "the run directory, by default runs/DATA-METHOD-SEED; the same command resumes it")
    seed: int = define_setting(0, "seeds the splits, sample order, views and initial weights", maximum=2**32 - 1)


@dataclass(frozen=True)
class DataConfig:
    source: str = define_setting(
        "",
        "a dataset name such as cifar100; class directories; an image list; an .npz; Parquet; packed data",
        name="data",
    )
    root: str = define_setting(
        "", "the directory of named datasets; default: $FASTJIG_DATA, else the user cache", name="data_root"
    )
    image_size: int = define_setting(224, "side length of the network input, in pixels", minimum=1, maximum=4096)
    resize: Literal["squash", "crop"] = define_setting("squash", "how an image is fitted to the canvas's aspect ratio")
    margin: float = define_setting(0.0, "fraction by which the canvas of photos exceeds --image-size", maximum=1)
    mean: tuple[float, ...] = define_setting((0.485, 0.456, 0.406), "RGB means for normalization", maximum=1)
    std: tuple[float, ...] = define_setting(
        (0.229, 0.224, 0.225), "RGB standard deviations for normalization", minimum=1e-3
    )
    interpolation: Literal["bilinear", "bicubic"] = define_setting("bilinear", "the resampling filter")
    intensity_range: tuple[float, ...] | None = define_setting(
        None, "the values mapped to black and white in images above 8 bits; default: measured", minimum=-math.inf
    )
    reduce_jpeg: bool = define_setting(
        False, "decode JPEGs that are far larger than the canvas at 1/2, 1/4 or 1/8 size"
    )
    decoding_version: int = define_setting(
        2, "1 ignores transparency and keeps the high byte of 16-bit files", minimum=1, maximum=2
    )
    holdout_classes: int = define_setting(0, "number of classes excluded from training and evaluated as outliers")
    reserve: bool = define_setting(False, "without a val split, set the threshold on images excluded from training")
    max_reserve: float = define_setting(
        1 / 3, "maximum fraction of the images that is reserved to support --keep", maximum=0.5
    )
    deduplicate: bool = define_setting(
        True, "exclude near-duplicates of training images from the other splits and the outliers"
    )

    def __post_init__(self) -> None:
        if len(self.mean) != 3 or len(self.std) != 3:
            raise UserError(f"--mean and --std each take three numbers, not {len(self.mean)} and {len(self.std)}")
        if (limits := self.intensity_range) is not None and not (len(limits) == 2 and limits[0] < limits[1]):
            raise UserError(f"--intensity-range takes a minimum and a larger maximum, not {list(limits)}")


@dataclass(frozen=True)
class ModelConfig:
    name: str = define_setting(
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "any timm model name, or wide_resnet28_10", name="model"
    )
    pretrained: bool = define_setting(True, "start from the model's pretrained weights")
    weights: str = define_setting(
        "", "start from an earlier run or detector file, or a checkpoint of --model: .safetensors, .pth or JAX .npz"
    )
    class_order: str = define_setting(
        "", "the order of a trained classifier's outputs: natural, alphabetical, or a file with a class on each line"
    )
    head_init: Literal["zeros", "random"] = define_setting(
        "zeros", "initial weights of a new classifier; default: zeros when fine-tuning"
    )
    classifier: Literal["trained", "discriminant"] = define_setting(
        "trained", "discriminant replaces the trained classifier by linear discriminants, fitted after training"
    )
    small_stem: bool = define_setting(False, "give a ResNet the CIFAR stem: 3x3, stride 1, no pooling")


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int = define_setting(15, "number of passes over the training images; 0 only evaluates the model")
    max_steps: int | None = define_setting(None, "stop after this many steps, without changing the schedule", minimum=1)
    batch_size: int = define_setting(128, "global batch size, summed over all processes", minimum=1)
    lr: float = define_setting(0.003, "learning rate")
    head_lr_factor: float = define_setting(1.0, "learning rate multiplier of the classifier")
    stem_lr_factor: float = define_setting(
        1.0, "learning rate multiplier of the first layer, rising to 1 at the last", maximum=1
    )
    trainable_blocks: int | None = define_setting(
        None, "train only this many of the last blocks; 0 freezes the backbone; default: the recipe's, or all layers"
    )
    schedule: Literal["steps", "cosine"] = define_setting("steps", "the learning rate schedule")
    lr_drops: tuple[float, ...] = define_setting(
        (2 / 3,), "steps: fractions of --epochs after which the learning rate is divided by 10", maximum=1
    )
    cosine_span: float = define_setting(1.0, "cosine: length of the schedule, as a multiple of --epochs", minimum=1)
    warmup: float = define_setting(0.0, "fraction of the steps used for learning rate warmup", maximum=1)
    warmup_from: float = define_setting(0.0, "initial learning rate of the warmup, as a fraction of --lr", maximum=1)
    optimizer: Literal["sgd", "adamw"] = define_setting("sgd", "the optimizer")
    momentum: float = define_setting(0.9, "SGD momentum", maximum=1)
    nesterov: bool = define_setting(False, "use Nesterov momentum")
    weight_decay: float = define_setting(5e-4, "SGD decays every parameter, and AdamW only matrices and kernels")
    augment: bool = define_setting(True, "apply the method's flips, rotations, crops and color jitter")
    crop: Literal["none", "shifted", "resized", "framed"] = define_setting(
        "none", "the random crop, for methods that do not prescribe one"
    )


@dataclass(frozen=True)
class EvaluationConfig:
    ood: tuple[str, ...] | None = define_setting(
        None, "outlier datasets to evaluate on, as names or paths; default: the paper's"
    )
    suite: str | None = define_setting(
        None, "a published group of outlier datasets to evaluate on", choices=lambda: SUITE_NAMES
    )
    protocol: Literal["matched", "published"] = define_setting(
        "matched", "matched first resizes outliers to the size of the training images"
    )
    score: str = define_setting(
        "thresholded_norm", "the score that the detector uses; default: the method's", choices=SCORES.keys
    )
    scores: tuple[str, ...] = define_setting(
        ("thresholded_norm", "msp", "energy"), "scores to report", choices=lambda: (*SCORES, "all")
    )
    keep: float = define_setting(
        0.95, "fraction of new in-distribution images that the threshold accepts", minimum=0.01, maximum=1
    )


@dataclass(frozen=True)
class RuntimeConfig:
    pipeline: Literal["auto", "resident", "dali", "ffcv", "torch"] = define_setting("auto", "the data pipeline")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = define_setting("auto", "floating-point precision of training")
    compile: bool | None = define_setting(None, "compile the network's blocks; default: on a GPU")
    fused_blocks: bool = define_setting(
        False, "on an H100 or H200, train small ViTs on fused kernels; not yet run on a GPU"
    )
    cuda_graph: bool = define_setting(True, "on a GPU, replay each step as a CUDA graph")
    log_with: tuple[Literal["tensorboard", "wandb"], ...] = define_setting(
        (), "also send each epoch's metrics to these trackers"
    )


# By attribute name in `Settings`.
SECTIONS: dict[str, type] = {
    "data": DataConfig,
    "model": ModelConfig,
    "training": TrainingConfig,
    "evaluation": EvaluationConfig,
    "runtime": RuntimeConfig,
}
