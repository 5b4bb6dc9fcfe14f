"""Cuts a reduction into pieces of contiguous real numbers, so that its scratch memory doesn't grow with the tensor.

Pieces are ranges of the elements in row-major order, so ranks agree on them whatever their strides. Each element is
reduced on its own, so the cuts change no bit.
"""

from collections.abc import Callable, Iterator

from torch import Tensor

from samebits.distributed.call import REDUCE_SCATTER, Call, flat_reals

# Elements that a rank's share of a piece is a multiple of, so that the kernel's loads and NCCL's are 16 bytes wide.
ALIGNMENT = 8

# Reduces a piece's source into its target. They are one tensor, except in a reduce-scatter.
Exchange = Callable[[Tensor, Tensor], None]


def each(call: Call, rank: int, ranks: int, most_bytes: int, exchange: Exchange) -> None:
    """Exchange sources of up to `most_bytes`, and at least one. Only one piece's copies exist at a time."""
    # As in PyTorch, autograd doesn't hear of the change.
    output, sources = call.output.data, [source.data for source in call.sources]
    share = max(most_bytes // (ranks * ALIGNMENT * output.element_size()), 1) * ALIGNMENT
    step = share if call.name == REDUCE_SCATTER else share * ranks
    if call.name == REDUCE_SCATTER:
        sources = [source.clone() if _overwritten_early(source, output) else source for source in sources]
    for start in range(0, max(output.numel(), 1), step):
        span = range(start, min(start + step, output.numel()))
        if call.name == REDUCE_SCATTER:
            _scatter(call, sources, output, span, rank, ranks, exchange)
        else:
            _in_place(call, output, span, call.root in (None, rank), exchange)


def _in_place(call: Call, tensor: Tensor, span: range, keeps: bool, exchange: Exchange) -> None:
    direct = _is_flat(tensor) and call.operation.factor is None
    piece = _view(tensor, span) if direct else _read(tensor, span, tensor.new_empty(len(span)))
    reals = _scaled(call, flat_reals(piece))
    exchange(reals, reals)
    if keeps and not direct:
        _write(tensor, span, piece)


def _scatter(
    call: Call, sources: list[Tensor], output: Tensor, span: range, rank: int, ranks: int, exchange: Exchange
) -> None:
    width, first = output.numel(), sources[0]
    # The exchange may write the result while it still reads other ranks' parts.
    apart = not _overlap(first, output) or output.data_ptr() - first.data_ptr() == rank * output.nbytes
    if len(sources) == 1 and len(span) == width and _is_flat(first) and apart and call.operation.factor is None:
        rows = first
    else:
        rows = first.new_empty(ranks, len(span))
        if len(sources) == 1 and _is_flat(first):
            rows.copy_(first.view(ranks, width)[:, span.start : span.stop])
        else:
            for member, row in enumerate(rows):
                source, offset = (first, member * width) if len(sources) == 1 else (sources[member], 0)
                _read(source, range(offset + span.start, offset + span.stop), row)
    piece = _view(output, span) if _is_flat(output) else output.new_empty(len(span))
    exchange(_scaled(call, flat_reals(rows)), flat_reals(piece))
    if not _is_flat(output):
        _write(output, span, piece)


def _scaled(call: Call, reals: Tensor) -> Tensor:
    return reals if call.operation.factor is None else reals.mul_(call.operation.factor)


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _view(tensor: Tensor, span: range) -> Tensor:
    return tensor if len(span) == tensor.numel() else tensor.view(-1)[span.start : span.stop]


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _overwritten_early(source: Tensor, output: Tensor) -> bool:
    """An output that is exactly one rank's part of the input overwrites only what its own piece has read."""
    if not _overlap(source, output):
        return False
    return not (_is_flat(source) and _is_flat(output)) or (output.data_ptr() - source.data_ptr()) % output.nbytes != 0


def _read(tensor: Tensor, span: range, flat: Tensor) -> Tensor:
    for block, place in _paired(tensor, span, flat):
        place.copy_(block)
    return flat


def _write(tensor: Tensor, span: range, flat: Tensor) -> None:
    for block, place in _paired(tensor, span, flat):
        block.copy_(place)


def _paired(tensor: Tensor, span: range, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    at = 0
    for block in _blocks(tensor if tensor.dim() else tensor.view(1), span.start, span.stop):
        yield block, flat[at : at + block.numel()].view(block.shape)
        at += block.numel()


def _blocks(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that hold these elements in order: the end of a row, whole rows, and the start of one."""
    while start < stop:
        width = tensor.numel() // len(tensor)
        row, column = divmod(start, width)
        if not column and (rows := (stop - start) // width):
            yield tensor[row : row + rows]
            start += rows * width
        else:
            end = min(stop, (row + 1) * width)
            yield from _blocks(tensor[row], column, end - row * width)
            start = end
