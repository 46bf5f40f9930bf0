"""Registers the built-in methods, with their settings and recipe values."""

from dataclasses import dataclass
from typing import Literal

from fastjig.config import recipes
from fastjig.config.fast_recipe import PUZZLE_NAMES, uses_discriminant
from fastjig.config.registration import register_method
from fastjig.config.registry import Overrides
from fastjig.config.settings import Settings
from fastjig.config.specs import define_setting
from fastjig_pipelines.dataset_names import THUMBNAIL_DATASETS
from fastjig_pipelines.errors import UserError

# The fast recipe's values for each --puzzle-type.
FAST_PUZZLES: dict[str, Overrides] = {
    "permutation": {"grid": 8, "puzzle_share": 0.125, "puzzle_weight": 0.1},
    "mosaic": {"grid": 4, "puzzle_share": 0.25, "puzzle_weight": 0.5, "penalty": "uniform"},
}


@dataclass(frozen=True)
class PuzzleConfig:
    grid: int = define_setting(3, "number of tiles along each side of a puzzle", minimum=2, maximum=64)

    def validate(self, settings: Settings) -> None:
        if self.grid > (image_size := settings.data.image_size):
            raise UserError(f"--grid {self.grid} is larger than --image-size {image_size}: use a smaller grid")


@dataclass(frozen=True)
class KnownOutliersConfig:
    oe_data: str = define_setting("", "known outliers to learn from, as a name or a path; a dozen images can suffice")


@dataclass(frozen=True)
class JigsawConfig(KnownOutliersConfig, PuzzleConfig):
    penalty: Literal["relu-norm", "norm", "squared-norm", "uniform"] = define_setting(
        "relu-norm", "the penalty on the logits of puzzles"
    )
    puzzle_weight: float = define_setting(1.0, "weight of the penalty")
    puzzle_share: float | None = define_setting(
        None,
        "add puzzles of this fraction of the images, as items of their own; default: a puzzle view of each image",
        maximum=1,
    )
    puzzle_type: Literal["permutation", "mosaic"] = define_setting(
        "permutation", "permute the tiles of an image, or replace half of them by those of another class"
    )

    def validate(self, settings: Settings) -> None:
        super().validate(settings)
        if self.puzzle_type == "mosaic" and self.puzzle_share is None:
            raise UserError("--puzzle-type mosaic needs the number of mosaics per image: add --puzzle-share 0.25")


@dataclass(frozen=True)
class TagFogConfig(PuzzleConfig):
    puzzles_per_image: int = define_setting(1, "fixed puzzles of each image; 0 removes the puzzle class", maximum=64)
    class_weight: float = define_setting(1.0, "weight of the cross-entropy loss")
    anchor_weight: float = define_setting(1.0, "weight of the text anchor loss")
    contrast_weight: float = define_setting(1.0, "weight of the supervised contrastive loss")
    anchor_temperature: float = define_setting(0.1, "temperature of the anchor loss", minimum=1e-3)
    contrast_temperature: float = define_setting(0.1, "temperature of the contrastive loss", minimum=1e-3)
    anchors: Literal["descriptions", "names", "random"] = define_setting("descriptions", "the source of the anchors")
    descriptions: str = define_setting("", "a JSON or CSV file with a description of each class")
    clip_model: str = define_setting("ViT-L-14-quickgelu", "the open_clip model that embeds the descriptions")
    clip_weights: str = define_setting("openai", "the pretrained tag or weights file of --clip-model")

    def validate(self, settings: Settings) -> None:
        super().validate(settings)
        if not (self.class_weight or self.anchor_weight or self.contrast_weight):
            raise UserError("--class-weight, --anchor-weight and --contrast-weight are all 0: keep one positive")
        if self.descriptions and self.anchors != "descriptions":
            raise UserError(f"--descriptions would not be used with --anchors {self.anchors}: drop one")


@dataclass(frozen=True)
class VirtualOutliersConfig:
    vos_start: float = define_setting(0.4, "fraction of the epochs before outlier synthesis starts", maximum=1)
    vos_weight: float = define_setting(0.1, "weight of the uncertainty loss")


@dataclass(frozen=True)
class LogitNormConfig:
    logitnorm_temperature: float = define_setting(0.04, "temperature of the normalized logits", minimum=1e-4)


@dataclass(frozen=True)
class CiderConfig:
    cider_momentum: float = define_setting(0.95, "momentum of the prototypes' moving average", maximum=1)
    cider_weight: float = define_setting(1.0, "weight of the compactness loss")


@dataclass(frozen=True)
class OutlierExposureConfig(KnownOutliersConfig):
    oe_weight: float = define_setting(0.5, "weight of the loss on outliers")

    def validate(self, settings: Settings) -> None:
        if not self.oe_data:
            raise UserError(f"--method {settings.method} trains on real outliers: name them with --oe-data")


def _get_baseline_defaults(dataset_name: str | None, flags: Overrides) -> Overrides:
    if flags["recipe"] != "fast":
        return {}
    scores = ("joint", "thresholded_norm", "msp", "energy", "mahalanobis++")
    if uses_discriminant(dataset_name, flags):
        return {"classifier": "discriminant", "score": "distance_ratio", "scores": scores}
    return {"score": "joint", "scores": scores[1:]}


def _get_jigsaw_defaults(dataset_name: str | None, flags: Overrides) -> Overrides:
    if flags["recipe"] != "fast":
        return {}
    default_type = "mosaic" if uses_discriminant(dataset_name, flags) else "permutation"
    puzzles = FAST_PUZZLES.get(flags.get("puzzle_type", default_type), {}) | {"puzzle_type": default_type}
    if default_type == "mosaic" and PUZZLE_NAMES.isdisjoint(flags):
        puzzles["puzzle_share"] = 0  # they barely improve a discriminant: see docs/results.md
    return _get_baseline_defaults(dataset_name, flags) | puzzles


def _get_tagfog_defaults(dataset_name: str | None, flags: Overrides) -> Overrides:
    is_small = dataset_name in THUMBNAIL_DATASETS or recipes.has_small_images(dataset_name, flags)
    return {"grid": 4 if is_small else 8, "puzzles_per_image": 2 if dataset_name == "cifar10" else 1}


def _get_cider_defaults(dataset_name: str | None, flags: Overrides) -> Overrides:
    if dataset_name == "cifar10":
        return {"cider_weight": 2, "knn_k": 100}
    return {"cider_momentum": 0.5, "knn_k": 300} if dataset_name == "cifar100" else {}


register_method(
    "jigsaw",
    "fastjig.methods.jigsaw:Jigsaw",
    config=JigsawConfig,
    score="thresholded_norm",
    defaults=_get_jigsaw_defaults,
)
register_method(
    "tagfog",
    "fastjig.methods.tagfog:TagFog",
    config=TagFogConfig,
    score="react",
    defaults=_get_tagfog_defaults,
    paper_recipe=recipes.get_tagfog_recipe,
)
register_method("baseline", "fastjig.methods.baseline:Baseline", score="msp", defaults=_get_baseline_defaults)
register_method(
    "vos",
    "fastjig.methods.vos:VirtualOutliers",
    config=VirtualOutliersConfig,
    score="energy",
    paper_recipe=recipes.get_vos_recipe,
)
register_method("cnc", "fastjig.methods.cnc:CompoundedCorruptions", score="cnc")
register_method(
    "logitnorm",
    "fastjig.methods.logitnorm:LogitNorm",
    config=LogitNormConfig,
    score="msp",
    paper_recipe=recipes.get_openood_recipe,
)
register_method(
    "cider",
    "fastjig.methods.cider:Cider",
    config=CiderConfig,
    score="knn",
    defaults=_get_cider_defaults,
    paper_recipe=recipes.get_cider_recipe,
)
register_method(
    "oe",
    "fastjig.methods.oe:OutlierExposure",
    config=OutlierExposureConfig,
    score="msp",
    paper_recipe=recipes.get_openood_recipe,
)
