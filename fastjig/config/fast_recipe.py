"""The fast recipe: the backbone, the fine-tuning that suits it, and the values that depend on the dataset size."""

from typing import NamedTuple

from fastjig.config.registry import Overrides
from fastjig.config.sections import ModelConfig
from fastjig.config.settings import Settings
from fastjig.config.timm_preprocessing import MODEL_PREPROCESSING_NAMES, find_timm_config

DEFAULT_MODEL = "vit_small_patch14_dinov2.lvd142m"
IMAGENET_MODEL = "vit_small_patch16_224.augreg_in21k_ft_in1k"  # it keeps its classifier
# DINOv2 was pretrained on 98 px and larger crops. Its timm config says 518 px, which has 9.5 times the tokens of 168.
DINOV2_IMAGE_SIZE, MIN_DINOV2_IMAGE_SIZE = 168, 98
# The settings whose default depends on --puzzle-type, and on the model.
PUZZLE_TYPE_DEPENDENT_NAMES = frozenset({"puzzle_share", "puzzle_weight", "penalty", "grid"})
PUZZLE_NAMES = PUZZLE_TYPE_DEPENDENT_NAMES | {"puzzle_type"}
MODEL_DEPENDENT_NAMES = MODEL_PREPROCESSING_NAMES | {
    *("lr", "head_lr_factor", "stem_lr_factor", "epochs", "batch_size", "trainable_blocks"),
    *("classifier", "score", "scores"),
    *PUZZLE_NAMES,
}
MAX_SAMPLE_COUNT = 3_000_000
MIN_WARM_START_FRACTION = 0.25
MEDIUM_IMAGE_COUNT, LARGE_IMAGE_COUNT = 2_000, 20_000


class Schedule(NamedTuple):
    """`epochs` is adjusted to keep epochs × images between `min_sample_count` and `MAX_SAMPLE_COUNT`."""

    epochs: int
    max_epochs: int
    min_sample_count: int
    # For small, medium and large datasets.
    batch_sizes: tuple[int, int, int]
    trainable_blocks: tuple[int | None, int | None, int | None]


DINOV2_SCHEDULE = Schedule(3, 10, 1_000, (16, 64, 128), (4, 4, None))
GENERAL_SCHEDULE = Schedule(6, 40, 4_000, (32, 64, 128), (None, None, None))


def select_model(dataset_name: str | None, flags: Overrides) -> str:
    """Return the backbone: DINOv2, unless `flags` leave its weights unused or need an ImageNet classifier."""
    if "model" in flags:
        return flags["model"]
    if dataset_name and dataset_name.startswith("imagenet"):
        return IMAGENET_MODEL
    has_other_weights = flags.get("weights") or not flags.get("pretrained", True)
    is_small = flags.get("image_size", DINOV2_IMAGE_SIZE) < MIN_DINOV2_IMAGE_SIZE
    return ModelConfig.name if has_other_weights or is_small or _uses_existing_head(flags) else DEFAULT_MODEL


def _uses_existing_head(flags: Overrides) -> bool:
    """Return whether `flags` refer to a classifier that was trained elsewhere."""
    fits_head = flags.get("trainable_blocks") == 0 or flags.get("classifier") == "discriminant"
    return bool(flags.get("class_order")) or (flags.get("epochs") == 0 and not fits_head)


def _has_initial_weights(flags: Overrides) -> bool:
    return bool(flags.get("pretrained", True) or flags.get("weights"))


def _is_pretrained_dinov2(model: str, flags: Overrides) -> bool:
    return "_dinov2" in model and _has_initial_weights(flags)


def get_backbone_overrides(model: str, flags: Overrides) -> Overrides:
    """Return the learning rates, and any other values, that suit the initial weights of `model`."""
    if not _has_initial_weights(flags):
        return {"lr": 5e-4}
    if _is_pretrained_dinov2(model, flags):
        return {"lr": 1e-4, "head_lr_factor": 20, "stem_lr_factor": 0.05, "image_size": DINOV2_IMAGE_SIZE}
    # Convolutional classifiers and the smallest supervised ViTs tolerate a high learning rate. It can erase the
    # features of other transformers and of self-supervised weights. The classifier's is the same in both cases.
    config = find_timm_config(model)
    is_small_vit = model.startswith(("vit_tiny_patch16", "vit_small_patch16", "deit_tiny_"))
    if config is None or (config.num_classes and (config.pool_size or is_small_vit)):
        return {"lr": 5e-4, "head_lr_factor": 10, "stem_lr_factor": 0.12}
    return {"lr": 5e-5, "head_lr_factor": 100, "stem_lr_factor": 0.12}


def uses_discriminant(dataset_name: str | None, flags: Overrides) -> bool:
    """Return whether `jigsaw` and `baseline` end with a discriminant classifier."""
    if "classifier" in flags:
        return flags["classifier"] == "discriminant"
    return _is_pretrained_dinov2(select_model(dataset_name, flags), flags) and not _uses_existing_head(flags)


def _scale_epochs(epochs: int, new_fraction: float, classifier: str) -> int:
    """A discriminant is fitted to every class without training. A trained classifier has to learn an added one."""
    if classifier == "discriminant":
        return int(epochs * new_fraction)
    return max(1, round(epochs * max(new_fraction, MIN_WARM_START_FRACTION)))


def apply_dataset_size(settings: Settings, image_count: int, new_fraction: float = 1) -> Settings:
    """Return `settings` with the values that the recipe derives from the number of training images.

    `new_fraction` of those images are new to the detector of `--weights`, and the epochs are proportional to it.
    """
    is_dinov2 = _is_pretrained_dinov2(settings.model.name, settings.as_flags())
    schedule = DINOV2_SCHEDULE if is_dinov2 else GENERAL_SCHEDULE
    sample_count = min(max(schedule.epochs * image_count, schedule.min_sample_count), MAX_SAMPLE_COUNT)
    size_index = (image_count >= MEDIUM_IMAGE_COUNT) + (image_count >= LARGE_IMAGE_COUNT)
    # With a frozen backbone, the discriminant would replace all that training changes.
    is_frozen = settings.training.trainable_blocks == 0 and settings.model.classifier == "discriminant"
    epochs = min(max(round(sample_count / image_count), 1), schedule.max_epochs)
    values: Overrides = {
        "epochs": 0 if is_frozen else _scale_epochs(epochs, new_fraction, settings.model.classifier),
        "batch_size": schedule.batch_sizes[size_index],
        "trainable_blocks": schedule.trainable_blocks[size_index],
    }
    return settings.override(size_dependent_names=(), **{name: values[name] for name in settings.size_dependent_names})
