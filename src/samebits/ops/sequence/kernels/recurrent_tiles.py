"""What the kernels of the chunked recurrence share: how their buffers are laid out, and how they multiply.

Sequence n keeps its chunks in consecutive slots from `bounds[n] // CHUNK + n`, so the host can size every buffer
without reading `bounds`. That leaves at most one spare slot after each sequence. `spans` has each slot's first token
and number of tokens. Other buffers have an entry for each *cell*, which is one head of one slot, padded with zeros:

    totals    [CHUNK]           G, the running sum of log decays
    factors   [3, CHUNK]        exp(G), exp(G[-1] - G) and β
    states    [VALUES, KEYS]    Sᵀ at the chunk's start
    updates   [CHUNK, VALUES]   U
    scores    [CHUNK, CHUNK]    scale Γ ∘ Q Kᵀ
    inverses  [CHUNK, CHUNK]    T; None for Mamba-2

The symbols are those of `reference/recurrent.py`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.launch import DotKernel

SINCE_START, UNTIL_END, WEIGHT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class ProductKernel(DotKernel):
    """A kernel of several matrix products, which on Hopper too uses `mma.sync` and not `wgmma`.

    With `wgmma`, Triton 3.4 to 3.8 and the ptxas that they bundle turn some kernels of this shape into wrong results
    or stray reads, at tile sizes that change with the release: flash-linear-attention's issues 640 and 984, and
    Triton's 11366 and 11781.
    """

    SWITCHES = (*DotKernel.SWITCHES, "DISABLE_MMA_V3")


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + a @ b` in float32, with `a` rounded to the type of `b`. Never TF32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def elements(eighths: tl.tensor) -> tl.tensor:
    """Widths and strides arrive divided by 8, which is how the compiler learns that rows are aligned."""
    return eighths.to(tl.int32) * 8


@triton.jit
def cell_of(index: tl.tensor, spans: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, ...]:
    """The cell in 64 bits, its head, its first token and its number of tokens."""
    slot, head = index // heads.to(tl.int32), index % heads.to(tl.int32)
    return index.to(tl.int64), head, tl.load(spans + 2 * slot), tl.load(spans + 2 * slot + 1).to(tl.int32)


@triton.jit
def sequence_of(bounds: tl.tensor, sequence: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its first token, its length, its first slot, and whether it has a spare slot."""
    start, end = tl.load(bounds + sequence).to(tl.int64), tl.load(bounds + sequence + 1).to(tl.int64)
    length = (end - start).to(tl.int32)
    return start, length, start // CHUNK + sequence, end // CHUNK - start // CHUNK == tl.cdiv(length, CHUNK)


@triton.jit
def token_tile(
    tensor: tl.tensor, stride: tl.tensor, first: tl.tensor, count: tl.tensor, head: tl.tensor, width: tl.tensor,
    column: tl.tensor, CHUNK: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers and mask for some columns of one head in a [tokens, heads, width] tensor."""
    rows, columns = tl.arange(0, CHUNK)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return tensor + (first * stride + head * width) + (rows * stride + columns), (rows < count) & (columns < width)


@triton.jit
def load_tokens(
    tensor: tl.tensor, stride: tl.tensor, first: tl.tensor, count: tl.tensor, head: tl.tensor, width: tl.tensor,
    column: tl.tensor, CHUNK: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = token_tile(tensor, stride, first, count, head, width, column, CHUNK, COLUMNS)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def grid(ROWS: tl.constexpr, COLUMNS: tl.constexpr, ROW_STEP: tl.constexpr, COLUMN_STEP: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * ROW_STEP + tl.arange(0, COLUMNS)[None, :] * COLUMN_STEP


@triton.jit
def square(buffer: tl.tensor, cell: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return buffer + cell * (CHUNK * CHUNK) + grid(CHUNK, CHUNK, CHUNK, 1)


@triton.jit
def factor(factors: tl.tensor, cell: tl.tensor, WHICH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (cell * 3 + WHICH) * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def chunk_decay(factors: tl.tensor, cell: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (cell * 3 + SINCE_START) * CHUNK + (CHUNK - 1))


@triton.jit
def decays_between(totals: tl.tensor, cell: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Γ, but with anything above the diagonal, infinity included. Callers select from it."""
    total = tl.load(totals + cell * CHUNK + tl.arange(0, CHUNK))
    return tl.exp((total[:, None] - total[None, :]).to(tl.float32))


@triton.jit
def lower(x: tl.tensor, DIAGONAL: tl.constexpr) -> tl.tensor:
    """As `torch.tril`."""
    at = tl.arange(0, x.shape[0])
    return tl.where(at[None, :] <= at[:, None] + DIAGONAL, x, 0.0)


@triton.jit
def _end_state(
    index: tl.tensor, keys: tl.tensor, values: tl.tensor, column: tl.tensor, key: tl.tensor,
    TILE: tl.constexpr, CHUNK: tl.constexpr, KEYS_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Offsets and mask for a block of Sᵀ in a tensor of initial or final states."""
    rows, columns = column + tl.arange(0, TILE)[:, None], key + tl.arange(0, CHUNK)[None, :]
    within = columns * values + rows if KEYS_FIRST else rows * keys + columns
    return index.to(tl.int64) * keys * values + within, (rows < values) & (columns < keys)


@triton.jit
def load_state(
    tensor: tl.tensor, index: tl.tensor, keys: tl.tensor, values: tl.tensor, column: tl.tensor,
    TILE: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, KEYS_FIRST: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """`TILE` rows of Sᵀ, or zeros, in blocks of `CHUNK` keys.

    Triton would share out a wider block by columns, and every warp would then need all of it as an operand.
    """
    state = ()
    for key in tl.static_range(0, KEYS, CHUNK):
        if tensor is None:
            state += (tl.zeros((TILE, CHUNK), tl.float32),)
        else:
            at, mask = _end_state(index, keys, values, column, key, TILE, CHUNK, KEYS_FIRST)
            state += (tl.load(tensor + at, mask, 0.0),)
    return state


@triton.jit
def store_state(
    tensor: tl.tensor, state: tl.tuple, index: tl.tensor, keys: tl.tensor, values: tl.tensor,
    column: tl.tensor, TILE: tl.constexpr, CHUNK: tl.constexpr, KEYS_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    for block in tl.static_range(len(state)):
        at, mask = _end_state(index, keys, values, column, block * CHUNK, TILE, CHUNK, KEYS_FIRST)
        tl.store(tensor + at, state[block], mask)


@triton.jit
def load_key_blocks(
    tensor: tl.tensor, stride: tl.tensor, first: tl.tensor, count: tl.tensor, group: tl.tensor, keys: tl.tensor,
    CHUNK: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    tiles = ()
    for key in tl.static_range(0, KEYS, CHUNK):
        tiles += (load_tokens(tensor, stride, first, count, group, keys, key, CHUNK, CHUNK),)
    return tiles


@triton.jit
def keep_state(pointers: tl.tensor, state: tl.tuple, CHUNK: tl.constexpr) -> None:
    for block in tl.static_range(len(state)):
        tl.store(pointers + block * CHUNK, state[block])


@triton.jit
def read_state(state: tl.tuple, k: tl.tuple) -> tl.tensor:
    """Sᵀ Kᵀ."""
    total = product(state[0], tl.trans(k[0]))
    for block in tl.static_range(1, len(state)):
        total = product(state[block], tl.trans(k[block]), total)
    return total


@triton.jit
def write_state(state: tl.tuple, decay: tl.tensor, rows: tl.tensor, k: tl.tuple) -> tuple[tl.tensor, ...]:
    """decay Sᵀ + rows K."""
    written = ()
    for block in tl.static_range(len(state)):
        written += (product(rows, k[block], state[block] * decay),)
    return written
