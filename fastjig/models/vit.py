"""A faster forward pass for timm's vision transformers, which leaves the timm model unmodified."""

import math
from collections.abc import Callable, Container
from itertools import takewhile
from typing import Any

import torch
from timm.layers import LayerScale, Mlp, PatchEmbed
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, scaled_dot_product_attention

from fastjig_kernels.render.reference import split_into_patches
from fastjig_kernels.transformer import run_blocks, supports_shape
from fastjig_kernels.transformer.reference import BlockWeights


class OptimizedViT:
    """Computes `model.forward_features` from the parameters of `model`, and has no state dict of its own.

    Each optimization is exact, and is enabled only if the model's layers support it.
    """

    def __init__(self, model: VisionTransformer, image_size: int) -> None:
        self.model: Any = model
        self.patch_size = _get_patch_size(model, image_size)  # 0 if patch rows are not accepted
        self.class_token_only = model.global_pool == "token" and _has_plain_attention(model.blocks[-1])
        self.is_fused = False
        self._forward_class_token: Callable[[Block, Tensor], Tensor] = forward_class_token

    def fuse_blocks(self, image: Tensor) -> bool:
        """Enable the fused kernels if they support every block at the size of `image`, and return whether they do."""
        sequence_length = self._embed_tokens(image).shape[1]
        self.is_fused = all(_supports_fusion(block, sequence_length) for block in self.model.blocks)
        return self.is_fused

    def compile_class_token_block(self) -> None:
        self._forward_class_token = torch.compile(forward_class_token, dynamic=False)

    def forward_features(self, images: Tensor) -> Tensor:
        """`images` is (N, 3, H, W), or patch rows (N, patch_count, patch_size² × 3)."""
        model = self.model
        if self.patch_size and self._uses_fused_blocks(images) and _has_affine_embedding(model):
            rows = images if images.ndim == 3 else _extract_patch_rows(images, self.patch_size)
            # The positions include the bias and the prefix tokens, and the first fused kernel adds them.
            projection = model.patch_embed.proj
            positions = model._pos_embed(projection.bias.expand(1, rows.shape[1], -1))[0]
            return model.norm(self._forward_fused(linear(rows, _flatten_kernel(projection)), positions))
        return model.norm(self.forward_blocks(self._embed_tokens(images)))

    def forward_with_patch_means(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return `forward_features(images)`, and the mean patch token after each of the first three quarters."""
        depths = [quarter * len(self.model.blocks) // 4 for quarter in (1, 2, 3)]
        tokens, means = self._forward_leading_blocks(images, depths, self._compute_patch_mean)
        return self.model.norm(self._forward_last_block(self.model.blocks[-1], tokens)), means

    def forward_with_statistics(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the final tokens, and (N, width) statistics of up to 8 blocks that span the last two thirds.

        They are the mean and the standard deviation of the patch tokens and, but for the last block, the class token.
        """
        model, block_count = self.model, len(self.model.blocks)
        depths = range(block_count, block_count // 3, -math.ceil(block_count / 12))
        tokens, statistics = self._forward_leading_blocks(images, depths, self._compute_statistics)
        tokens = model.norm(model.blocks[-1](tokens))
        return tokens, statistics + self._compute_statistics(tokens)[:2]

    def _forward_leading_blocks(
        self, images: Tensor, depths: Container[int], pool: Callable[[Tensor], list[Tensor]]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the input of the last block, and the results of `pool` after the earlier blocks at `depths`.

        The tokens are standardized for `pool`, as a few have very large norms.
        """
        tokens, vectors = self._embed_tokens(images), []
        for depth, block in enumerate(self.model.blocks[:-1], 1):
            tokens = block(tokens)
            if depth in depths:
                vectors += pool(layer_norm(tokens, tokens.shape[2:]))
        return tokens, vectors

    def _compute_patch_mean(self, tokens: Tensor) -> list[Tensor]:
        return [tokens[:, self.model.num_prefix_tokens :].mean(dim=1)]

    def _compute_statistics(self, tokens: Tensor) -> list[Tensor]:
        prefix_count = self.model.num_prefix_tokens
        patches, class_tokens = tokens[:, prefix_count:], [tokens[:, 0].clone()] if prefix_count else []
        return [patches.mean(dim=1), patches.std(dim=1, correction=0), *class_tokens]

    def forward_blocks(self, tokens: Tensor) -> Tensor:
        """Return (N, 1, width) if `class_token_only`, else every token."""
        if self._uses_fused_blocks(tokens):
            return self._forward_fused(tokens)
        *leading_blocks, last_block = self.model.blocks
        for block in leading_blocks:
            tokens = block(tokens)
        return self._forward_last_block(last_block, tokens)

    def _uses_fused_blocks(self, inputs: Tensor) -> bool:
        """Scores are computed in float32, which the fused kernels do not implement."""
        return self.is_fused and (self.model.training or torch.is_autocast_enabled(inputs.device.type))

    def _forward_last_block(self, block: Block, tokens: Tensor) -> Tensor:
        return self._forward_class_token(block, tokens) if self.class_token_only else block(tokens)

    def _embed_tokens(self, images: Tensor) -> Tensor:
        model = self.model
        return model.norm_pre(model.patch_drop(model._pos_embed(self._embed_patches(images))))

    def _embed_patches(self, images: Tensor) -> Tensor:
        embedding = self.model.patch_embed
        if images.ndim == 4:
            return embedding(images)
        return embedding.norm(linear(images, _flatten_kernel(embedding.proj), embedding.proj.bias))

    def _forward_fused(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """Frozen leading blocks run separately, so that they save no activations and have no backward pass."""
        blocks, sequence_length = list(self.model.blocks), tokens.shape[1] if positions is None else len(positions)
        frozen_blocks = list(takewhile(lambda block: not block.attn.qkv.weight.requires_grad, blocks[:-1]))
        if frozen_blocks:
            tokens, positions = _run_fused_blocks(frozen_blocks, tokens, positions, sequence_length), None
        output_length = 1 if self.class_token_only else sequence_length
        return _run_fused_blocks(blocks[len(frozen_blocks) :], tokens, positions, output_length)


def _extract_patch_rows(images: Tensor, patch_size: int) -> Tensor:
    return split_into_patches(images.movedim(1, -1), patch_size).reshape(len(images), -1, 3 * patch_size**2)


def _flatten_kernel(projection: nn.Conv2d) -> Tensor:
    """Return the weight of the linear layer that applies `projection` to patch rows."""
    return projection.weight.permute(0, 2, 3, 1).flatten(1)


def _run_fused_blocks(blocks: list[Any], tokens: Tensor, positions: Tensor | None, output_length: int) -> Tensor:
    device_type = tokens.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tokens.dtype
    with torch.autocast(device_type, enabled=False):
        weights = BlockWeights(
            *_stack_parameters(blocks, "norm1"),
            *_stack_parameters(blocks, "attn.qkv"),
            *_fold_layer_scale(blocks, "attn.proj", "ls1"),
            *_stack_parameters(blocks, "norm2"),
            *_stack_parameters(blocks, "mlp.fc1"),
            *_fold_layer_scale(blocks, "mlp.fc2", "ls2"),
        )
        num_heads, eps = blocks[-1].attn.num_heads, blocks[-1].norm1.eps
        return run_blocks(tokens, weights, num_heads, eps, dtype, output_length, positions)


def _stack_parameters(blocks: list[Any], layer_name: str) -> tuple[Tensor, Tensor]:
    layers = [block.get_submodule(layer_name) for block in blocks]
    return torch.stack([layer.weight for layer in layers]), torch.stack([layer.bias for layer in layers])


def _fold_layer_scale(blocks: list[Any], layer_name: str, scale_name: str) -> tuple[Tensor, Tensor]:
    """Fold each LayerScale, if the blocks have them, into the linear layer that precedes it."""
    weight, bias = _stack_parameters(blocks, layer_name)
    scales = [block.get_submodule(scale_name) for block in blocks]
    if not isinstance(scales[0], LayerScale):
        return weight, bias
    gamma = torch.stack([scale.gamma for scale in scales])
    return weight * gamma[:, :, None], bias * gamma


def forward_class_token(block: Any, tokens: Tensor) -> Tensor:
    """Return `block(tokens)[:, :1]`. The other tokens serve only as keys and values."""
    attention = block.attn
    width = attention.qkv.out_features // 3
    weights = attention.qkv.weight.split([width, 2 * width])
    biases = attention.qkv.bias.split([width, 2 * width])
    normalized = block.norm1(tokens)
    head_shape = (attention.num_heads, attention.head_dim)
    query = linear(normalized[:, :1], weights[0], biases[0]).unflatten(2, head_shape).transpose(1, 2)
    key, value = linear(normalized, weights[1], biases[1]).unflatten(2, (2, *head_shape)).unbind(2)
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    if attention.fused_attn:
        attention_output = scaled_dot_product_attention(query, key, value)
    else:
        attention_output = (query * attention.scale @ key.mT).softmax(dim=-1) @ value
    token = tokens[:, :1] + block.drop_path1(block.ls1(attention.proj(attention_output.transpose(1, 2).flatten(2))))
    return token + block.drop_path2(block.ls2(block.mlp(block.norm2(token))))


def _is_identity(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Identity) or (isinstance(layer, nn.Dropout) and layer.p == 0)


def _has_only_layers(module: nn.Module, *names: str) -> bool:
    """Return whether every child of `module` outside `names` is an identity function."""
    return all(_is_identity(layer) for name, layer in module.named_children() if name not in names)


def _has_affine_embedding(model: Any) -> bool:
    layers = model.patch_embed.norm, model.pos_drop, model.patch_drop, model.norm_pre
    return model.patch_embed.proj.bias is not None and all(map(_is_identity, layers))


def _has_plain_attention(block: Any) -> bool:
    if type(block) is not Block or type(block.attn) is not Attention:
        return False
    return block.attn.qkv.bias is not None and _has_only_layers(block.attn, "qkv", "proj")


def _get_patch_size(model: Any, image_size: int) -> int:
    embedding = model.patch_embed
    if type(embedding) is not PatchEmbed or not embedding.flatten or model.dynamic_img_size:
        return 0
    height, width = embedding.patch_size
    return height if height == width and image_size % height == 0 else 0


def _supports_fusion(block: Any, sequence_length: int) -> bool:
    if not (_has_plain_attention(block) and type(block.mlp) is Mlp):
        return False
    layers: Any = block.norm1, block.attn.proj, block.norm2, block.mlp.fc1, block.mlp.fc2
    exact_gelu = type(block.mlp.act).__name__ == "GELU" and getattr(block.mlp.act, "approximate", "none") == "none"
    return (
        exact_gelu
        and _has_only_layers(block, "norm1", "attn", "ls1", "norm2", "mlp", "ls2")
        and all(type(scale) in (LayerScale, nn.Identity) for scale in (block.ls1, block.ls2))
        and _has_only_layers(block.mlp, "fc1", "act", "fc2")
        and all(isinstance(layer, nn.LayerNorm | nn.Linear) and layer.bias is not None for layer in layers)
        and supports_shape(layers[3].in_features, layers[3].out_features, block.attn.num_heads, sequence_length)
    )
