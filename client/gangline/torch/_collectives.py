"""Each of PyTorch's collectives as blocking calls of a group."""

from collections.abc import Sequence
from typing import Any

import torch

from gangline import Group
from gangline.torch._work import Tensor

_OPS = {
    "SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
# From this many bytes a rank, a gather's time is in its bytes and not in its round trips.
_GATHER_IN_PLACE = 1 << 20


def _kind(op: Any) -> str:
    return str(getattr(op, "op", op).name)  # of a ReduceOp, or of its bare kind


def is_known(op: Any) -> bool:
    return _kind(op) in _OPS


def op_name(op: Any, tensors: Sequence[Tensor]) -> str:
    kind = _kind(op)
    if kind not in _OPS:
        raise ValueError(f"the gangline backend has no ReduceOp.{kind}; it has {', '.join(_OPS)}")
    if kind == "SUM" and all(tensor.dtype == torch.bool for tensor in tensors):
        return "or"  # as adding booleans is in PyTorch
    return _OPS[kind]


def all_reduce(group: Group, tensors: list[Tensor], op: Any) -> None:
    name = op_name(op, tensors)
    if len(tensors) != 1:
        group.all_reduce(tensors, name)
    elif tensors[0].is_sparse:
        _sum_sparse(group, tensors[0], name)
    else:
        group.all_reduce(tensors[0], name)


def _sum_sparse(group: Group, tensor: Tensor, op: str) -> None:
    if op != "sum":
        raise ValueError(f"sparse tensors can only be summed, and this call asks for the {op}")
    mine = tensor.coalesce()
    indices, values = group.all_gather(mine.indices().T).T, group.all_gather(mine.values())
    total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True)
    tensor.copy_(total.coalesce())


def reduce(group: Group, tensor: Tensor, op: Any, root: int) -> None:
    out = tensor if group.rank == root else torch.empty_like(tensor)
    group.all_reduce(tensor, op_name(op, [tensor]), out=out)


def broadcast(group: Group, tensor: Tensor, root: int) -> None:
    group.broadcast(_movable(tensor), root)


def all_gather(group: Group, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    _check_count(group, outputs)
    _check_fit(outputs[group.rank], tensor)
    if sum(output.nbytes for output in outputs) >= _GATHER_IN_PLACE * group.size:
        _fill(outputs[group.rank], tensor)
        for root, output in enumerate(outputs):
            broadcast(group, output, root)
        return
    joined = group.all_gather(_flat(tensor))
    sizes = [output.numel() for output in outputs]
    if len(joined) != sum(sizes):
        raise ValueError(
            f"the ranks gave {len(joined)} elements, and the output holds {sum(sizes)}"
        )
    for output, part in zip(outputs, joined.split(sizes), strict=True):
        _fill(output, part)


def all_gather_single(group: Group, output: Tensor, tensor: Tensor) -> None:
    _check_multiple(group, output, tensor)
    plain = output.contiguous()
    all_gather(group, plain.view(group.size, tensor.numel()).unbind(), tensor)
    if plain is not output:
        output.copy_(plain)


def reduce_scatter(group: Group, output: Tensor, inputs: Sequence[Tensor], op: Any) -> None:
    _check_count(group, inputs)
    _check_fit(output, inputs[group.rank])
    name, sizes = op_name(op, inputs), [tensor.numel() for tensor in inputs]
    joined = torch.cat([tensor.reshape(-1) for tensor in inputs])
    if len(set(sizes)) == 1:
        _fill(output, group.reduce_scatter(joined, name))
    else:
        _fill(output, group.all_reduce(joined, name).split(sizes)[group.rank])


def reduce_scatter_single(group: Group, output: Tensor, tensor: Tensor, op: Any) -> None:
    _check_multiple(group, tensor, output)
    _fill(output, group.reduce_scatter(tensor.reshape(-1), op_name(op, [tensor])))


def all_to_all(group: Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    _check_count(group, outputs)
    for output, part in zip(outputs, group.all_to_all([*map(_flat, inputs)]), strict=True):
        _check_fit(_movable(output), part)
        _fill(output, part)


def all_to_all_single(
    group: Group, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int]
) -> None:
    def split(whole: Tensor, rows: list[int]) -> Any:
        if not rows and len(whole) % group.size:
            raise ValueError(f"{len(whole)} rows do not divide among {group.size} ranks")
        return whole.split_with_sizes(rows or [len(whole) // group.size] * group.size)

    all_to_all(group, split(output, output_rows), split(tensor, input_rows))


def gather(group: Group, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    nothing = [tensor.new_empty(0)] * group.size
    inputs = [*nothing[:root], tensor, *nothing[root + 1 :]]
    all_to_all(group, outputs if group.rank == root else nothing, inputs)


def scatter(group: Group, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    nothing = [output.new_empty(0)] * group.size
    outputs = [*nothing[:root], output, *nothing[root + 1 :]]
    all_to_all(group, outputs, inputs if group.rank == root else nothing)


def _movable(tensor: Tensor) -> Tensor:
    """Gangline has no 8-bit floats, but it can move them as bytes."""
    return (
        tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    )


def _flat(tensor: Tensor) -> Tensor:
    return _movable(tensor).reshape(-1)


def _fill(output: Tensor, values: Tensor) -> None:
    _movable(output).copy_(_movable(values).reshape(output.shape))


def _check_count(group: Group, tensors: Sequence[Tensor]) -> None:
    if len(tensors) != group.size:
        raise ValueError(f"expected a tensor for each of {group.size} ranks, not {len(tensors)}")


def _check_fit(output: Tensor, values: Tensor) -> None:
    if (output.dtype, output.numel()) != (values.dtype, values.numel()):
        raise ValueError(f"an output is {_show(output)}, and what goes in it is {_show(values)}")


def _check_multiple(group: Group, whole: Tensor, part: Tensor) -> None:
    if (whole.dtype, whole.numel()) != (part.dtype, part.numel() * group.size):
        raise ValueError(f"{_show(whole)} is not {_show(part)} for each of {group.size} ranks")


def _show(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
