"""The description of a score in a detector file."""

from pathlib import Path
from typing import Any

from torch import Tensor

from fastjig.config.registry import SCORES, require_registered
from fastjig.config.specs import build_config, flatten_config
from fastjig.models.network import Network
from fastjig.scores.base import Score, build_score


def describe_score(name: str, score: Score) -> dict[str, Any]:
    """Return the detector's keys for `score`. Built-in scores read their config only in `fit`, so it is not stored."""
    if not SCORES[name].is_plugin:
        return {"score": name}
    return {"score": name, "score_module": SCORES[name].module, "score_config": flatten_config(score.config)}


def restore_score(description: dict[str, Any], state: dict[str, Tensor], network: Network, file: Path) -> Score:
    """Return the fitted score of the detector in `file`. A plug-in must be registered already: it is not imported."""
    name = description["score"]
    require_registered("score", name, description.get("score_module"), file)
    config: Any = build_config(SCORES[name].config_class, description.get("score_config", {}))
    score = build_score(name, network, len(description["classes"]), config)
    # A missing key raises KeyError.
    score.state = {key: state[key].to(network.device) for key in (*state, *score.state_names)}
    return score
