"""The base classes of scores."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastjig.config.registry import SCORES
from fastjig.config.specs import build_config
from fastjig.models.network import Network, Outputs
from fastjig.scores.statistics import TrainingStatistics
from fastjig_pipelines.errors import UserError


class ScoreNotApplicableError(UserError):
    """A score cannot be computed for this network. The message gives the reason."""


class Score(ABC):
    """An OOD score, higher for in-distribution images. Override `score`, and `fit` if it needs training statistics.

    Attributes:
        network: The trained network.
        num_classes: The number of in-distribution classes.
        config: The score's settings: an instance of the config class that it is registered with.
        state: The tensors that `fit` computes. They are stored in the detector file.
        state_names: The keys that `state` must have before scoring. Optional.
        needs_custom_forward: Whether `score` takes the outputs of `custom_forward`, not of the shared forward pass.
        supports_half_precision: Whether a GPU may run the network in float16 on large training and outlier sets.
        chunk_size: The maximum number of rows in one call of `score`.
    """

    state_names: ClassVar[tuple[str, ...]] = ()
    needs_custom_forward: ClassVar[bool] = False
    supports_half_precision: ClassVar[bool] = False
    chunk_size = 1024

    def __init__(self, network: Network, num_classes: int, config: Any) -> None:
        self.network = network
        self.num_classes = num_classes
        self.config = config
        self.state: dict[str, Tensor] = {}

    def fit(self, training: TrainingStatistics) -> None:  # noqa: B027  (optional)
        """Fill `self.state` from the network's outputs on the unaugmented training images."""

    @abstractmethod
    def score(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the (N,) scores of (N, width) `features` and (N, num_classes + extra classes) `logits`.

        The inputs are float64, so that confident predictions do not tie. Use only tensor operations, so that the
        score can be exported to ONNX.
        """

    def custom_forward(self, images: Tensor) -> Outputs:
        """Return the inputs of `score` for normalized (N, 3, height, width) `images`."""
        return self.network(images)

    @property
    def needs_fit(self) -> bool:
        """Whether the score overrides `fit` and has not been fitted."""
        return type(self).fit is not Score.fit and not self.state

    def fit_state(self, training: TrainingStatistics) -> None:
        """Call `fit`, and verify that the detector file will hold everything that it computed."""
        attributes = dict(vars(self))
        self.fit(training)
        for name, value in vars(self).items():
            if name != "state" and value is not attributes.get(name):
                raise UserError(
                    f"{type(self).__name__}.fit sets self.{name}, which the detector file would not store: "
                    f'use self.state["{name}"]'
                )
        self.state = {name: torch.as_tensor(value).detach() for name, value in self.state.items()}

    @torch.no_grad()
    def __call__(self, outputs: Outputs) -> Tensor:
        """Return the (N,) float64 scores of `outputs`, on the CPU."""
        if missing_names := [name for name in self.state_names if name not in self.state]:
            raise UserError(f"{type(self).__name__} has no {missing_names[0]} yet: fit it before scoring")
        self.state = {name: value.to(self.network.device) for name, value in self.state.items()}
        chunks = zip(*(values.split(self.chunk_size) for values in outputs), strict=True)
        return torch.cat([self._score_chunk(*chunk) for chunk in chunks])

    def _score_chunk(self, features: Tensor, logits: Tensor) -> Tensor:
        scores = self.score(*(values.to(self.network.device, torch.float64) for values in (features, logits)))
        if not isinstance(scores, Tensor) or scores.shape != logits.shape[:1]:
            actual = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise UserError(f"{type(self).__name__}.score must return a tensor of shape ({len(logits)},), not {actual}")
        return scores.to("cpu", torch.float64)


class HeadScore(Score):
    """A score that reads the (num_classes, width) `weight` and the (num_classes,) `bias` of a linear classifier."""

    def __init__(self, network: Network, num_classes: int, config: Any) -> None:
        super().__init__(network, num_classes, config)
        head = network.get_linear_head()
        if head is None:
            raise ScoreNotApplicableError("it needs a network whose logits are one linear layer on its features")
        self.full_head = [parameter.detach().double() for parameter in head]
        self.weight, self.bias = (parameter[:num_classes] for parameter in self.full_head)

    def compute_energy(self, features: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return the (N,) logsumexp of the logits of (N, width) `features`. `weight` replaces `self.weight`."""
        return (features @ (self.weight if weight is None else weight).T + self.bias).logsumexp(dim=1)


def build_score(name: str, network: Network, num_classes: int, config: Any = None) -> Score:
    """Return the unfitted score registered as `name`. `config` defaults to the defaults of its config class."""
    entry = SCORES[name]
    return entry.load_class()(network, num_classes, config or build_config(entry.config_class, {}))
