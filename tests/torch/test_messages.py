"""The point-to-point calls of torch.distributed on the backend."""

import pytest

import gangline

pytestmark = pytest.mark.slow


def test_messages_are_matched_by_tag_in_any_order(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        big = 1 << 20
        if rank == 0:
            for tag, value in [(1, 10), (2, 20), (1, 11), (3, 30)]:
                dist.send(torch.full([big], value), 1, tag=tag)
            dist.recv(torch.empty(0), 1)
            dist.send(torch.tensor(40), 1, tag=4)
            return None
        last = torch.tensor(0)
        pending = dist.irecv(last, 0, tag=4)  # it must not hold up the ones behind it
        got = []
        for tag in (3, 1, 2, 1):
            x = torch.zeros(big, 2, dtype=torch.int64)[:, 0]
            dist.recv(x, 0, tag=tag)
            got += x.unique().tolist()
        dist.send(torch.empty(0), 0)
        pending.wait()
        return [*got, last.item()]

    assert job(2, member)[1] == [30, 10, 20, 11, 40]


def test_a_ring_of_large_sends_does_not_deadlock(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        out = torch.empty(4 << 20)
        send = dist.P2POp(dist.isend, torch.full_like(out, rank), (rank + 1) % 3)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, out, (rank - 1) % 3)]):
            work.wait()
        return out.unique().item()

    assert job(3, member) == [2, 0, 1]


@pytest.mark.parametrize(("dtype", "length"), [("float32", 3), ("int32", 2)])
def test_a_message_that_does_not_fit_ends_the_process_group(job, dtype, length):
    def member(rank):
        import torch
        import torch.distributed as dist

        x = torch.tensor([7.0, 8.0])
        with pytest.raises(gangline.CallMismatch) as caught:
            if rank == 0:
                dist.send(torch.arange(length, dtype=getattr(torch, dtype)), 1)
            dist.recv(x, 1 - rank)
        with pytest.raises(gangline.CallMismatch):
            dist.barrier()
        assert isinstance(caught.value, RuntimeError) and x.tolist() == [7, 8]
        return str(caught.value)

    for message in job(2, member):
        assert f"rank 0 sent {dtype}[{length}]; rank 1 called recv(float32[2], src=0)" in message


def test_a_receive_from_any_source_names_the_sender(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        def message(sender, tag):
            return torch.arange(6).view(2, 3) + 10 * sender + 100 * tag

        pair = dist.new_group([1, 2])
        if rank != 1:
            for tag in (1, 2):
                dist.send(message(rank, tag), 1, tag=tag)
            if rank == 2:
                dist.send(message(rank, 0), 1, group=pair)
            return None
        x, senders = torch.zeros(3, 2, dtype=torch.int64).T, []
        for tag in (2, 2, 1, 1):
            if tag == 2:
                senders.append(dist.recv(x, tag=tag))
            else:
                senders.append(dist.irecv(x, tag=tag)._source_rank())
            assert torch.equal(x, message(senders[-1], tag))
        in_pair = dist.recv(x, group=pair)
        assert torch.equal(x, message(2, 0))
        return sorted(senders[:2]), sorted(senders[2:]), in_pair

    assert job(3, member)[1] == ([0, 2], [0, 2], 2)
