"""A trained network in the form that pytorch-ood and OpenOOD expect."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from fastjig.models.network import Network
from fastjig_pipelines.errors import UserError


class Classifier(nn.Module):
    """Maps normalized (N, 3, H, W) images to (N, num_classes) logits, without any extra class.

    `Detector.transform` returns host tensors, so `images` can be on any device. Outputs are on `images.device`.
    """

    def __init__(self, network: Network, num_classes: int) -> None:
        super().__init__()
        self.network = network
        head = network.get_linear_head()
        if head is None:
            raise UserError("this network's logits are not one linear layer on its features: use detector.network")
        self.fc = nn.Linear(network.feature_width, num_classes, device="meta")
        self.fc.weight, self.fc.bias = (nn.Parameter(tensor[:num_classes].detach().clone()) for tensor in head)

    def features(self, images: Tensor) -> Tensor:
        return self.network(images.to(self.network.device)).features.to(images.device)

    def forward(self, images: Tensor, return_feature: bool = False) -> Any:
        features = self.features(images.to(self.network.device))
        logits = self.fc(features).to(images.device)
        return (logits, features.to(images.device)) if return_feature else logits

    def get_fc(self) -> tuple[np.ndarray, np.ndarray]:
        return self.fc.weight.numpy(force=True), self.fc.bias.numpy(force=True)

    def get_fc_layer(self) -> nn.Linear:
        return self.fc
