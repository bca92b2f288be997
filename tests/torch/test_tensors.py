"""A plain group's calls on CPU tensors."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_members")]

DTYPES = ["bfloat16", "float16", "float32", "float64", "uint8", "int32", "int64", "complex64"]


def test_every_collective_keeps_the_dtype_in_any_layout(gang):
    def member(group):
        import torch

        for dtype in (getattr(torch, name) for name in DTYPES):
            for layout in (
                lambda t: t,
                lambda t: t.T.contiguous().T,
                lambda t: t.repeat(1, 2)[:, :3],
            ):

                def of(rank, dtype=dtype, layout=layout):
                    return layout((torch.arange(12).view(4, 3) + rank).to(dtype))

                def same(got, expected):
                    torch.testing.assert_close(got, expected, rtol=0, atol=0)

                x, total = of(group.rank), of(0) + of(1)
                same(group.all_gather(x), torch.cat([of(0), of(1)]))
                same(group.reduce_scatter(x), total.chunk(2)[group.rank])
                same(group.all_to_all(x.chunk(2)), [of(r).chunk(2)[group.rank] for r in (0, 1)])
                same(group.all_reduce(x, out=of(9)), total)
                same(group.all_reduce_async(of(group.rank)).result(), total)
                same(group.broadcast(of(group.rank), root=1), of(1))
                group.send(x, 1) if group.rank == 0 else same(group.recv(of(9), 0), of(0))
                address = x.data_ptr()
                assert group.all_reduce(x) is x and x.data_ptr() == address
                same(x, total)

    gang(2, member)


def test_a_strided_view_changes_only_its_own_elements(gang):
    def member(group):
        import torch

        whole = torch.ones(2, 4, dtype=torch.bfloat16)
        group.all_reduce(whole[:, 1::2])
        return whole.tolist()

    assert gang(2, member) == [[[1, 2, 1, 2]] * 2] * 2


def test_parameters_are_reduced_in_place_and_stay_trainable(gang):
    def member(group):
        import torch

        weights = [
            torch.nn.Parameter(torch.full(shape, group.rank + 1.0, dtype=dtype))
            for shape, dtype in [((3,), torch.float32), ((), torch.bfloat16)]
        ]
        group.all_reduce(weights, "mean")
        group.all_reduce(weights[0])
        sum(weight.square().sum() for weight in weights).backward()
        return [weight.grad.tolist() for weight in weights]

    assert gang(2, member) == [[[6, 6, 6], 3]] * 2


def test_tensors_without_memory_of_their_own_are_refused(gang):
    def member(group):
        import torch

        for tensor in (
            torch.eye(2).to_sparse(),
            torch.ones(2, dtype=torch.complex64).conj(),
            torch.ones(2, device="meta"),
            torch.ones(2, dtype=torch.float8_e5m2),
        ):
            with pytest.raises(TypeError):
                group.all_reduce(tensor)
        return group.all_reduce(torch.ones(())).item()

    assert gang(2, member) == [2, 2]
