"""The renderer in torch, one operation at a time. It is the fallback and the other backends' reference.

Intermediate views are (N, H, W, C) with values in [0, 255], and stay uint8 until an operation needs floats.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from fastjig_kernels.permute.custom_op import permute_op
from fastjig_kernels.permute.tiling import Tiling
from fastjig_kernels.render.color_reference import apply_color_jitter
from fastjig_kernels.render.view_table import ROTATION_BITS, Column, RenderSpec

# Views are rendered in chunks whose intermediates fit in the CPU cache.
PIXELS_PER_CHUNK = 2**18
# Up to this canvas size, batched matrix multiplication is faster than resampling each image.
MAX_MATMUL_CANVAS_SIZE = 64


def render_reference(pixels: Tensor, table: Tensor, spec: RenderSpec, output: Tensor) -> None:
    """Write the views of `render_views` to `output`."""
    tiling = spec.get_tiling(*pixels.shape[1:3])
    # Repeated along a row, because broadcasting over a last dimension of 3 is slow.
    mean, std = (table.new_tensor(values).repeat(spec.size, 1) for values in (spec.mean, spec.std))
    shift, scale = -mean / std, 1 / (255 * std)
    use_matmul = spec.bicubic or max(pixels.shape[1:3]) <= MAX_MATMUL_CANVAS_SIZE
    resample = partial(_resample_by_matmul, bicubic=spec.bicubic) if use_matmul else _resample_each
    chunk_size = max(1, PIXELS_PER_CHUNK // spec.size**2)
    with torch.autocast(pixels.device.type, enabled=False):
        for rows, output_chunk in zip(table.split(chunk_size), output.split(chunk_size), strict=True):
            images = pixels.index_select(0, rows[:, Column.SOURCE].long())
            if spec.permute_before_resize:
                images = _permute_puzzles(images, rows, tiling)
            images = _rotate_views(resample(images.expand(-1, -1, -1, 3), rows, spec.size), rows)
            if spec.color:
                images = apply_color_jitter(images.permute(0, 3, 1, 2) / 255, rows).mul_(255).permute(0, 2, 3, 1)
            # The permutation commutes with normalization, and is cheaper before it.
            images = (
                (images if spec.permute_before_resize else _permute_puzzles(images, rows, tiling)).float().contiguous()
            )
            in_place = spec.channels_last and not spec.patch_size and spec.dtype == torch.float32
            images = torch.addcmul(shift, images, scale, out=output_chunk.permute(0, 2, 3, 1) if in_place else images)
            if not spec.permute_before_resize and (is_puzzle := rows[:, Column.PUZZLE] != 0).any():
                images[is_puzzle, tiling.covered_height :] = images[is_puzzle, :, tiling.covered_width :] = 0
            if not in_place:
                store_views(images, output_chunk, spec.patch_size)


def split_into_patches(images: Tensor, patch_size: int) -> Tensor:
    """Return a (N, patch rows, patch columns, patch_size, patch_size, C) view of (N, H, W, C) `images`."""
    return images.unflatten(2, (-1, patch_size)).unflatten(1, (-1, patch_size)).transpose(2, 3)


def store_views(images: Tensor, output: Tensor, patch_size: int) -> None:
    """Copy (N, size, size, 3) `images` to `output`, converting to its dtype and layout."""
    if patch_size:
        patches = split_into_patches(images, patch_size)
        output.view(patches.shape).copy_(patches)
    else:
        output.copy_(images.permute(0, 3, 1, 2))


def _permute_puzzles(images: Tensor, rows: Tensor, tiling: Tiling) -> Tensor:
    is_clean = rows[:, Column.PUZZLE] == 0
    if is_clean.all():
        return images
    orders = rows[:, Column.ORDER :].long()
    permuted = permute_op(images.permute(0, 3, 1, 2), orders, tiling.rows, tiling.columns, False, False).permute(
        0, 2, 3, 1
    )
    clean_indices = is_clean.nonzero()[:, 0]
    return permuted.index_copy_(0, clean_indices, images.index_select(0, clean_indices))


def _resample_each(images: Tensor, rows: Tensor, size: int) -> Tensor:
    """Crop, flip and resize each image separately."""
    views = []
    for image, row in zip(images.permute(0, 3, 1, 2).split(1), rows[:, : Column.COS].int().tolist(), strict=True):
        top, left, height, width = row[Column.TOP : Column.WIDTH + 1]
        if (padding := max(-top, -left, top + height - image.shape[2], left + width - image.shape[3])) > 0:
            image, top, left = pad(image, (padding,) * 4), top + padding, left + padding
        image = image[:, :, top : top + height, left : left + width]
        for axis, column in ((3, Column.FLIP_X), (2, Column.FLIP_Y)):
            image = image.flip(axis) if row[column] else image
        if (height, width) != (size, size):
            image = interpolate(image.float(), (size, size), mode="bilinear")
        views.append(image.permute(0, 2, 3, 1))
    return torch.cat(views)


def _resample_by_matmul(images: Tensor, rows: Tensor, size: int, bicubic: bool) -> Tensor:
    """Crop, flip and resize by multiplying each image with a matrix on either side."""
    view_count, height, width, _ = images.shape
    build_matrices = build_bicubic_matrices if bicubic else _build_bilinear_matrices
    y_matrices = build_matrices(rows[:, Column.TOP], rows[:, Column.HEIGHT], rows[:, Column.FLIP_Y], height, size)
    x_matrices = build_matrices(rows[:, Column.LEFT], rows[:, Column.WIDTH], rows[:, Column.FLIP_X], width, size)
    pixel_rows = images.transpose(2, 3).to(torch.float32, memory_format=torch.contiguous_format).flatten(1, 2)
    resized_rows = (pixel_rows @ x_matrices.mT).view(view_count, height, 3, size).transpose(2, 3).flatten(2)
    views = (y_matrices @ resized_rows).view(view_count, size, size, 3)
    return views.clamp_(0, 255) if bicubic else views


def build_bicubic_matrices(start: Tensor, length: Tensor, flip: Tensor, canvas_size: int, size: int) -> Tensor:
    """Return the weight of each canvas pixel in each output pixel, shaped (view_count, size, canvas_size).

    Taps outside the crop are dropped and the others renormalized. Taps inside it but outside the canvas are black.
    """
    start, length, flip = (values[:, None, None] for values in (start, length, flip))
    centers = torch.arange(size, device=start.device)[:, None] + 0.5
    position = torch.where(flip != 0, size - centers, centers) * length / size - 0.5
    taps = position.floor() + torch.arange(-1, 3, device=start.device)
    distance = (taps - position).abs()
    inner, outer = (1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    weights = torch.where(distance < 1, inner, outer) * ((taps >= 0) & (taps < length))
    columns = (start + taps).long()
    weights = weights / weights.sum(dim=2, keepdim=True) * ((columns >= 0) & (columns < canvas_size))
    return weights.new_zeros(len(weights), size, canvas_size).scatter_add_(
        2, columns.clamp(0, canvas_size - 1), weights
    )


def _build_bilinear_matrices(start: Tensor, length: Tensor, flip: Tensor, canvas_size: int, size: int) -> Tensor:
    """Return the weight of each canvas pixel in each output pixel, shaped (view_count, size, canvas_size)."""
    start, length, flip = start[:, None], length[:, None], flip[:, None]
    centers = torch.arange(size, device=start.device) + 0.5
    centers = torch.where(flip != 0, size - centers, centers)
    position = start + (centers * length / size - 0.5).clamp(min=0).minimum(length - 1)
    return (position[..., None] - torch.arange(canvas_size, device=start.device)).abs_().neg_().add_(1).clamp_(min=0)


def _rotate_views(images: Tensor, rows: Tensor) -> Tensor:
    """Rotate about the center with nearest-neighbor sampling and black fill."""
    cos, sin = (rows[:, column, None, None].int() for column in (Column.COS, Column.SIN))
    if not sin.any() and (cos == 1 << ROTATION_BITS).all():
        return images
    view_count, size = images.shape[:2]
    # Offsets from the center, doubled so that they are integers.
    x_offsets = torch.arange(1 - size, size, 2, dtype=torch.int32, device=images.device)
    y_offsets = x_offsets[:, None]
    # Out-of-bounds coordinates are clamped to a black border, which shifts the center by one pixel.
    padded, padded_size = pad(images, (0, 0, 1, 1, 1, 1)), size + 2
    center = padded_size << ROTATION_BITS
    x = (
        ((cos * x_offsets + center) - sin * y_offsets)
        .bitwise_right_shift_(ROTATION_BITS + 1)
        .clamp_(0, padded_size - 1)
    )
    y = (
        ((sin * x_offsets + center) + cos * y_offsets)
        .bitwise_right_shift_(ROTATION_BITS + 1)
        .clamp_(0, padded_size - 1)
    )
    view_offsets = torch.arange(0, view_count * padded_size**2, padded_size**2, dtype=torch.int32, device=images.device)
    index = x.add_(y, alpha=padded_size).add_(view_offsets[:, None, None])
    return padded.reshape(-1, 3).index_select(0, index.flatten()).view(view_count, size, size, 3)
