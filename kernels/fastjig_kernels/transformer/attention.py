"""Attention for short sequences, with FlashAttention's online softmax (Dao 2023), on the packed layout of qkv.

Each program computes one head of one image. Two of its operands stay in shared memory, each as a tuple of blocks of
BLOCK_N tokens, while it iterates over the others in blocks of BLOCK_M. The last block of a tuple has LAST_BLOCK_N.
The loops disable code motion, which would keep the address of every block in registers.

qkv and grad_qkv are (batch_size, SEQUENCE_LENGTH, 3 × WIDTH). output and grad_output are (batch_size, QUERY_LENGTH,
WIDTH). logsumexp, in base 2, and delta are (batch_size, num_heads, QUERY_LENGTH rounded up to a multiple of 16).
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _compute_offsets(start: tl.tensor, STRIDE: tl.constexpr, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tuple:
    rows = start + tl.arange(0, BLOCK)[:, None]
    return rows, rows * STRIDE + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def _load_block(
    pointer: tl.tensor,
    start: tl.tensor,
    END: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Rows from END on are read as zeros."""
    rows, offsets = _compute_offsets(start, STRIDE, BLOCK, HEAD_DIM)
    return tl.load(pointer + offsets, mask=rows < END, other=0.0)


@triton.jit
def _load_blocks(
    pointer: tl.tensor,
    END: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    LAST_BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    blocks: tl.tuple = ()
    for start in tl.static_range(0, END, BLOCK):
        blocks += (_load_block(pointer, start, END, STRIDE, BLOCK if start + BLOCK < END else LAST_BLOCK, HEAD_DIM),)
    return blocks


@triton.jit
def _load_row_vector(pointer: tl.tensor, START: tl.constexpr, END: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Elements from END on are read as zeros."""
    offsets = START + tl.arange(0, BLOCK)
    values = tl.load(pointer + offsets, offsets < END, 0.0) if START + BLOCK > END else tl.load(pointer + offsets)
    return values[None, :]


@triton.jit
def _store_block(
    pointer: tl.tensor, start: tl.tensor, END: tl.constexpr, STRIDE: tl.constexpr, tile: tl.tensor
) -> None:
    rows, offsets = _compute_offsets(start, STRIDE, tile.shape[0], tile.shape[1])
    tl.store(pointer + offsets, tile, mask=rows < END)


@triton.jit
def _compute_head_offsets(
    batch_head: tl.tensor,
    SEQUENCE_LENGTH: tl.constexpr,
    QUERY_LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """Return the offsets of one head of one image in qkv, output and logsumexp."""
    batch_head = batch_head.to(tl.int64)
    image, column = batch_head // (WIDTH // HEAD_DIM), batch_head % (WIDTH // HEAD_DIM) * HEAD_DIM
    return (
        image * SEQUENCE_LENGTH * 3 * WIDTH + column,
        image * QUERY_LENGTH * WIDTH + column,
        batch_head * ((QUERY_LENGTH + 15) // 16 * 16),
    )


@triton.jit
def attention_forward_kernel(
    qkv: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    SEQUENCE_LENGTH: tl.constexpr,
    QUERY_LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAST_BLOCK_N: tl.constexpr,
) -> None:
    """Keys and values stay in shared memory."""
    SOFTMAX_SCALE_LOG2: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    qkv_offset, output_offset, logsumexp_offset = _compute_head_offsets(
        tl.num_programs(0) - 1 - tl.program_id(0), SEQUENCE_LENGTH, QUERY_LENGTH, WIDTH, HEAD_DIM
    )
    qkv += qkv_offset
    keys = _load_blocks(qkv + WIDTH, SEQUENCE_LENGTH, 3 * WIDTH, BLOCK_N, LAST_BLOCK_N, HEAD_DIM)
    values = _load_blocks(qkv + 2 * WIDTH, SEQUENCE_LENGTH, 3 * WIDTH, BLOCK_N, LAST_BLOCK_N, HEAD_DIM)
    for start in tl.range(0, QUERY_LENGTH, BLOCK_M, disable_licm=True):
        q = _load_block(qkv, start, QUERY_LENGTH, 3 * WIDTH, BLOCK_M, HEAD_DIM)
        row_max, row_sum = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        accumulator = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
        for index in tl.static_range(len(keys)):
            qk = tl.dot(q, keys[index].T)
            if index == len(keys) - 1:
                qk = tl.where(index * BLOCK_N + tl.arange(0, LAST_BLOCK_N) < SEQUENCE_LENGTH, qk, float("-inf"))
            previous_max, row_max = row_max, tl.maximum(row_max, tl.max(qk, 1) * SOFTMAX_SCALE_LOG2)
            if index:
                accumulator_scale = tl.exp2(previous_max - row_max)
                row_sum, accumulator = row_sum * accumulator_scale, accumulator * accumulator_scale[:, None]
            probabilities = tl.exp2(qk * SOFTMAX_SCALE_LOG2 - row_max[:, None])
            row_sum += tl.sum(probabilities, 1)
            accumulator = tl.dot(probabilities.to(q.dtype), values[index], accumulator)
        _store_block(output + output_offset, start, QUERY_LENGTH, WIDTH, accumulator * (1 / row_sum)[:, None])
        rows = start + tl.arange(0, BLOCK_M)
        tl.store(logsumexp + logsumexp_offset + rows, row_max + tl.log2(row_sum), mask=rows < QUERY_LENGTH)


@triton.jit
def attention_backward_kernel(
    qkv: tl.tensor,
    output: tl.tensor,
    grad_output: tl.tensor,
    logsumexp: tl.tensor,
    delta: tl.tensor,  # scratch memory for rowsum(output * grad_output)
    grad_qkv: tl.tensor,
    SEQUENCE_LENGTH: tl.constexpr,
    QUERY_LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAST_BLOCK_N: tl.constexpr,
) -> None:
    """Queries and their output gradients stay in shared memory, and dq, transposed, in registers."""
    SOFTMAX_SCALE: tl.constexpr = HEAD_DIM**-0.5
    SOFTMAX_SCALE_LOG2: tl.constexpr = SOFTMAX_SCALE * LOG2_E
    qkv_offset, output_offset, logsumexp_offset = _compute_head_offsets(
        tl.program_id(0), SEQUENCE_LENGTH, QUERY_LENGTH, WIDTH, HEAD_DIM
    )
    qkv, grad_qkv = qkv + qkv_offset, grad_qkv + qkv_offset
    logsumexp, delta = logsumexp + logsumexp_offset, delta + logsumexp_offset
    grad_outputs = _load_blocks(grad_output + output_offset, QUERY_LENGTH, WIDTH, BLOCK_N, LAST_BLOCK_N, HEAD_DIM)
    outputs = _load_blocks(output + output_offset, QUERY_LENGTH, WIDTH, BLOCK_N, LAST_BLOCK_N, HEAD_DIM)
    queries = _load_blocks(qkv, QUERY_LENGTH, 3 * WIDTH, BLOCK_N, LAST_BLOCK_N, HEAD_DIM)
    dq: tl.tuple = ()
    for index in tl.static_range(len(queries)):
        rows = index * BLOCK_N + tl.arange(0, queries[index].shape[0])
        tl.store(delta + rows, tl.sum(grad_outputs[index].to(tl.float32) * outputs[index], 1), rows < QUERY_LENGTH)
        dq += (tl.zeros((HEAD_DIM, rows.shape[0]), tl.float32),)
    tl.debug_barrier()  # other threads read delta

    for start in tl.range(0, SEQUENCE_LENGTH, BLOCK_M, disable_licm=True):
        k = _load_block(qkv + WIDTH, start, SEQUENCE_LENGTH, 3 * WIDTH, BLOCK_M, HEAD_DIM)
        v = _load_block(qkv + 2 * WIDTH, start, SEQUENCE_LENGTH, 3 * WIDTH, BLOCK_M, HEAD_DIM)
        dk, dv = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32), tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
        updated_dq: tl.tuple = ()
        for index in tl.static_range(len(queries)):
            q, do = queries[index], grad_outputs[index]
            column_logsumexp = _load_row_vector(logsumexp, index * BLOCK_N, QUERY_LENGTH, q.shape[0])
            # As initial accumulators, logsumexp and delta need no registers of their own.
            initial = tl.broadcast_to(column_logsumexp * (-1 / SOFTMAX_SCALE_LOG2), (BLOCK_M, q.shape[0]))
            exponent = tl.dot(k, q.T, initial) * SOFTMAX_SCALE_LOG2
            # A padding key is zero, so it adds nothing to dq provided that its probability is finite.
            probabilities = tl.exp2(tl.minimum(exponent, 0.0))
            dv = tl.dot(probabilities.to(k.dtype), do, dv)
            column_delta = _load_row_vector(delta, index * BLOCK_N, QUERY_LENGTH, q.shape[0])
            ds = (probabilities * tl.dot(v, do.T, tl.broadcast_to(-column_delta, exponent.shape))).to(k.dtype)
            dk = tl.dot(ds, q, dk)
            updated_dq += (tl.dot(k.T, ds, dq[index]),)
        dq = updated_dq
        _store_block(grad_qkv + WIDTH, start, SEQUENCE_LENGTH, 3 * WIDTH, dk * SOFTMAX_SCALE)
        _store_block(grad_qkv + 2 * WIDTH, start, SEQUENCE_LENGTH, 3 * WIDTH, dv)
    for index in tl.static_range(len(queries)):
        _store_block(grad_qkv, index * BLOCK_N, QUERY_LENGTH, 3 * WIDTH, dq[index].T * SOFTMAX_SCALE)
