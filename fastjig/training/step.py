"""One training step. It never synchronizes with the device, so it can be captured as a CUDA graph."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from fastjig.config.settings import Settings
from fastjig.methods.base import Method
from fastjig.models.batch_norm import has_batch_norm
from fastjig.models.network import Network, Outputs
from fastjig.runtime.accelerator import get_shard
from fastjig.runtime.collectives import gather_tensors
from fastjig.runtime.gradient_reducer import GradientReducer
from fastjig.runtime.sync_batch_norm import GlobalBatchNorm, normalize_global_batch
from fastjig.training.optimizer import Optimizer
from fastjig_kernels import transformer
from fastjig_pipelines.sampling.sampler import Shard

logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    images: Tensor  # this process's rows, one view after another
    labels: Tensor  # of the global batch


class ModelWithLoss(nn.Module):
    """The network on this process's rows, followed by the method's losses on the global batch."""

    def __init__(self, network: Network, method: Method, shard: Shard) -> None:
        super().__init__()
        self.network = network
        self.method = method
        self.shard = shard
        self.synchronizes_batch_norm = shard.world_size > 1 and has_batch_norm(network)
        self.normalize_global_batch: Callable[..., Tensor] = normalize_global_batch

    def compile_blocks(self) -> None:
        self.network.compile_blocks()
        if self.synchronizes_batch_norm:  # for layers outside the blocks, such as a ResNet's stem
            self.normalize_global_batch = torch.compile(normalize_global_batch, dynamic=False)

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        batch_size = len(labels)
        view_count = len(images) // self.shard.get_local_count(batch_size)
        with (
            GlobalBatchNorm(self.normalize_global_batch, self.shard, batch_size, view_count, images.device)
            if self.synchronizes_batch_norm
            else nullcontext(),
            self.network.select_convolutions(),
        ):
            local_outputs = self.network(images)
        outputs = Outputs(*gather_tensors(local_outputs, self.shard, batch_size, view_count))
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            return self.method(outputs, labels)


class TrainStep:
    def __init__(self, network: Network, method: Method, settings: Settings, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.model_with_loss = ModelWithLoss(network, method, get_shard(accelerator))
        self.model_with_loss.to(accelerator.device)
        is_fused = settings.runtime.fused_blocks and _enable_fused_blocks(network, settings, accelerator.device)
        if settings.runtime.compile and not is_fused:
            self.model_with_loss.compile_blocks()

        self.reducer = GradientReducer(self.model_with_loss) if accelerator.num_processes > 1 else None
        self.optimizer = Optimizer(self.model_with_loss, network, settings.training)
        # Device placement would replace the state tensors with copies.
        self.prepared_optimizer = accelerator.prepare_optimizer(self.optimizer.fused, device_placement=False)
        # Summed over the epoch's items. A non-finite loss persists in them until they are read.
        self.loss_sums: dict[str, Tensor] = {}

    def __call__(self, batch: Batch) -> None:
        with self.accelerator.autocast():
            losses = self.model_with_loss(batch.images, batch.labels)
        self.accelerator.backward(torch.stack(list(losses.values())).sum())
        if self.reducer:
            self.reducer.reduce_gradients()
        self.prepared_optimizer.step()
        self.prepared_optimizer.zero_grad(set_to_none=True)
        for name, loss in losses.items():
            if name not in self.loss_sums:
                self.loss_sums[name] = torch.zeros_like(loss, requires_grad=False)
            self.loss_sums[name].add_(loss.detach(), alpha=len(batch.labels))


def _enable_fused_blocks(network: Network, settings: Settings, device: torch.device) -> bool:
    """Return whether the fused kernels are enabled. If they cannot be, log the reason."""
    if not transformer.supports_device(device):
        reason = "the fused kernels need Triton and an H100 or H200"
    elif settings.runtime.precision == "fp32":
        reason = "the fused kernels need --precision bf16 or fp16"
    elif network.fuse_blocks():
        return True
    else:
        reason = f"the fused kernels do not support the blocks of {settings.model.name}"
    logger.warning(f"--fused-blocks has no effect: {reason}")
    return False
