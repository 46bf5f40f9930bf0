"""The methods in stock PyTorch, timm, torchvision and Pillow. None of fastjig's training code is used here.

published  the authors' implementation: fp32, with Pillow transforms and tile permutation in their number of workers
tuned      the fastest precision, torch.compile, fused SGD, channels last, pinned memory and a worker for each core;
           workers send uint8, and the device normalizes; on a CPU, also fastjig's settings of timm and glibc
ceiling    tuned, in a CUDA graph, on one preloaded batch
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from fastjig.config.settings import Settings
from fastjig.runtime.cpu_tuning import disable_fused_attention, disable_malloc_trim
from fastjig.runtime.hardware import DTYPES, count_usable_cores, select_fastest_precision
from stock_data import ViewDataset
from stock_losses import StockModelWithLoss

PREFETCHED_BATCHES = 2  # for each worker
START_METHOD = "fork"  # workers then start at once, and inherit the settings of glibc


def get_worker_count(version: str, method: str) -> int:
    return {"published": 16 if method == "tagfog" else 4, "tuned": count_usable_cores()}.get(version, 0)


def iterate_stock_steps(
    version: str, settings: Settings, pixels: np.ndarray, labels: np.ndarray, num_classes: int, device: torch.device
) -> Iterator[None]:
    """Build the model and the loader eagerly, and return an iterator that runs one training step per item."""
    tuned = version != "published"
    dataset = ViewDataset(pixels, labels, settings, as_uint8=tuned)
    loader = DataLoader(
        dataset,
        settings.training.batch_size,
        sampler=RandomSampler(dataset, num_samples=10**8),  # no epoch ends, so no workers are restarted
        num_workers=(worker_count := get_worker_count(version, settings.method)),
        multiprocessing_context=START_METHOD if worker_count else None,
        collate_fn=dataset.collate,
        pin_memory=tuned and device.type == "cuda",
    )
    model = StockModelWithLoss(settings, num_classes, tuned).to(device)
    if not tuned:
        return _iterate_published_steps(model, loader, settings, device)

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    if device.type == "cpu":  # fastjig's timm and glibc settings, which need none of its training code
        disable_malloc_trim()
        if select_fastest_precision(device) == "bf16":
            disable_fused_attention(model)
    step = _build_tuned_step(model, settings, device)
    normalize_batch = build_normalizer(settings, device)
    batches = (
        (normalize_batch([view.to(device, non_blocking=True) for view in views]), targets.to(device, non_blocking=True))
        for views, targets in loader
    )
    return (step(*batch) for batch in batches) if version == "tuned" else _iterate_ceiling_steps(step, batches, device)


def build_normalizer(settings: Settings, device: torch.device) -> Callable[[list[Tensor]], Tensor]:
    mean, std = (
        255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (settings.data.mean, settings.data.std)
    )
    grid = settings.method_config.grid if settings.method == "jigsaw" else 1
    tiled_size = settings.data.image_size // grid * grid
    dtype = _get_autocast_dtype(device)

    @torch.compile
    def normalize_batch(views: list[Tensor]) -> Tensor:
        images = (torch.cat(views) - mean) / std
        if settings.method == "jigsaw":
            images[len(views[0]) :, :, tiled_size:] = 0
            images[len(views[0]) :, :, :, tiled_size:] = 0
        return images.to(dtype, memory_format=torch.channels_last)

    return normalize_batch


def _build_sgd(model: nn.Module, settings: Settings, fused: bool | None) -> torch.optim.SGD:
    return torch.optim.SGD(
        model.parameters(),
        settings.training.lr,
        settings.training.momentum,
        weight_decay=settings.training.weight_decay,
        nesterov=settings.training.nesterov,
        fused=fused,
    )


def _iterate_published_steps(
    model: StockModelWithLoss, loader: DataLoader, settings: Settings, device: torch.device
) -> Iterator[None]:
    optimizer = _build_sgd(model, settings, fused=None)
    for views, labels in loader:
        optimizer.zero_grad()
        loss, features = model(torch.cat([view.to(device) for view in views]), labels.to(device))
        loss.backward()
        optimizer.step()
        model.after_step(features, labels)
        yield


def _get_autocast_dtype(device: torch.device) -> torch.dtype:
    return DTYPES[select_fastest_precision(device)]


def _build_tuned_step(
    model: StockModelWithLoss, settings: Settings, device: torch.device
) -> Callable[[Tensor, Tensor], None]:
    model.to(memory_format=torch.channels_last)
    optimizer = _build_sgd(model, settings, fused=True)
    dtype = _get_autocast_dtype(device)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    compiled = torch.compile(model)

    def step(images: Tensor, labels: Tensor) -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss, features = compiled(images, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        model.after_step(features, labels)

    return step


def _iterate_ceiling_steps(
    step: Callable[..., None], batches: Iterator[tuple[Tensor, ...]], device: torch.device
) -> Iterator[None]:
    run_step: Callable[[], None] = partial(step, *next(batches))
    eager_step = run_step  # keeps the graph's static inputs alive
    if device.type == "cuda":
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                run_step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            eager_step()
        run_step = graph.replay
    while True:
        run_step()
        yield
