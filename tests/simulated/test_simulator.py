"""The simulator itself: it finds what it should, and nothing where a program is right."""

import ctypes

import fakegpu
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl


@pytest.fixture(autouse=True)
def _finish_all_work():
    yield
    torch.cuda.synchronize()


@triton.jit
def _double(source, target, SIZE: tl.constexpr):
    tl.store(target + tl.arange(0, SIZE), 2 * tl.load(source + tl.arange(0, SIZE)))


def _moved(before):
    return {key: count - before[key] for key, count in fakegpu.counts().items()}


def _by_event(side):
    side.wait_stream(torch.cuda.current_stream())


def _by_host(side):
    torch.cuda.current_stream().synchronize()


def _by_polling(side):
    event = torch.cuda.current_stream().record_event()
    while not event.query():
        pass


def _by_third_stream(side):
    between = torch.cuda.Stream()
    between.wait_stream(torch.cuda.current_stream())
    side.wait_stream(between)


def _by_asking_once(side):
    torch.cuda.current_stream().record_event().query()


def _the_wrong_way_round(side):
    torch.cuda.current_stream().wait_stream(side)


_READS = {
    "operator": lambda source, target: torch.mul(source, 2, out=target),
    "triton": lambda source, target: _double[(1,)](source, target, len(source)),
}


@pytest.mark.parametrize("read", _READS)
@pytest.mark.parametrize(
    ("order", "races"),
    [
        (_by_event, False),
        (_by_host, False),
        (_by_polling, False),
        (_by_third_stream, False),
        (_by_asking_once, True),
        (_the_wrong_way_round, True),
    ],
)
def test_a_read_must_be_ordered_after_its_write(read, order, races):
    side, target = torch.cuda.Stream(), torch.empty(64, device="cuda")
    with fakegpu.expect_faults() as found:
        source = torch.ones(64, device="cuda")
        order(side)
        with torch.cuda.stream(side):
            _READS[read](source, target)
        side.synchronize()
    assert target.tolist() == [2] * 64
    assert ["reads memory that aten::fill_" in fault for fault in found] == [True] * races


@pytest.mark.parametrize("protection", [None, "wait", "record_stream"])
def test_memory_must_not_be_reused_before_its_last_read(protection):
    side, source = torch.cuda.Stream(), torch.ones(64, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with fakegpu.expect_faults() as found:
        with torch.cuda.stream(side):
            source.sum()
        if protection == "wait":
            torch.cuda.current_stream().wait_stream(side)
        elif protection == "record_stream":
            source.record_stream(side)
        del source
        torch.zeros(64, device="cuda")
    assert ["may still be reading" in fault for fault in found] == [True] * (protection is None)


def test_two_streams_may_write_other_columns_of_one_tensor():
    side, matrix = torch.cuda.Stream(), torch.zeros(4, 8, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with fakegpu.expect_faults() as found:
        matrix[:, :4] = 1
        with torch.cuda.stream(side):
            matrix[:, 4:] = 2
            assert not found
            matrix[3, 3] = 3
    assert len(found) == 1


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("direction", ["upload", "download"])
def test_the_host_must_wait_for_a_copy_of_pinned_memory(direction, waits):
    host, device = torch.ones(64).pin_memory(), torch.ones(64, device="cuda")
    with fakegpu.expect_faults() as found:
        source, target = (host, device) if direction == "upload" else (device, host)
        target.copy_(source, non_blocking=True)
        if waits:
            torch.cuda.synchronize()
        assert host.numpy().sum() == 64  # Reading beside an upload is no race.
        host.numpy()[:] = 0
    assert [direction in fault for fault in found] == [True] * (not waits)


def test_a_wait_drains_the_device_only_if_nothing_is_left_queued():
    tensor, before = torch.ones(4, device="cuda"), fakegpu.counts()
    event = torch.cuda.current_stream().record_event()
    tensor += 1
    event.synchronize()
    assert (_moved(before)["sync"], _moved(before)["drain"]) == (1, 0)
    tensor.nonzero()
    tensor[0].item()
    assert (_moved(before)["sync"], _moved(before)["drain"]) == (3, 2)


def test_traffic_counts_each_byte_that_a_kernel_reads_or_writes():
    source, target = torch.ones(2, 128, device="cuda")
    before = fakegpu.counts()
    source.add_(target)
    assert _moved(before)["traffic"] == 3 * 512
    _double[(1,)](source, target, 128)
    assert _moved(before)["traffic"] == 5 * 512


def test_memory_that_nothing_wrote_holds_nans():
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.empty(3 << 20, device="cuda").isnan().all()


def test_an_unknown_call_is_a_fault():
    with fakegpu.expect_faults() as found:
        assert ctypes.CDLL("libcuda.so.1").cuGraphCreate(None, 0) != 0
    assert found == ["the simulator does not know the call cuGraphCreate"]


def test_an_operator_without_values_is_an_error():
    tensor = torch.ones(4, 4, device="cuda")
    with pytest.raises(NotImplementedError, match="_fill_mem_eff_dropout_mask_"):
        torch._fill_mem_eff_dropout_mask_(tensor[None, None], 0.5, 0, 0)


def test_a_launch_outside_any_known_operator_is_a_fault():
    with fakegpu.expect_faults() as found:
        assert ctypes.CDLL("libcuda.so.1").cublasGemmEx() != 0
    assert "does not know the operator that launched cublasGemmEx" in found[0]


def test_cudas_own_checks_run():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    narrow = torch.ones(16, 8, device="cuda").to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    with pytest.raises((RuntimeError, ValueError), match="divisible by 16"):
        torch._scaled_mm(narrow, narrow.t(), one, one, out_dtype=torch.bfloat16)


def _grouped_attention(x):
    return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)


def _lstm(x):
    torch.manual_seed(0)
    return torch.nn.LSTM(16, 8).to(x)(x[0])[0]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (_grouped_attention, torch.half),
        (lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), x.flip(3)), torch.float32),
        (lambda x: F.rms_norm(x, [16], x[0, 0, 0]), torch.float32),
        (lambda x: F.layer_norm(x, [16], x[0, 0, 0]), torch.half),
        (lambda x: F.log_softmax(x, -1, dtype=torch.float32), torch.half),
        (_lstm, torch.float32),
    ],
)
def test_references_agree_with_the_cpu_in_forward_and_backward(function, dtype):
    values = torch.randn(2, 4, 16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    results = []
    for tensor in (values.cuda(), values.double()):
        output = function(tensor.requires_grad_())
        output.sin().sum().backward()
        results.append([output.cpu().double(), tensor.grad.cpu().double()])
    tolerance = 2e-2 if dtype is torch.half else 1e-4
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_attention_drops_the_same_weights_in_backward():
    query = torch.randn(1, 1, 8, 8, device="cuda", dtype=torch.half)
    value = torch.eye(8, device="cuda", dtype=torch.half)[None, None].requires_grad_()
    weights = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    weights.backward(value.detach())
    assert 8 < (weights == 0).sum() < 56
    torch.testing.assert_close(value.grad, weights.mT)


@pytest.mark.ranks(3)
def test_collectives_give_what_nccl_would():
    rank, ranks = dist.get_rank(), torch.arange(3.0, device="cuda")
    own, before = ranks + 10 * rank, fakegpu.counts()
    dist.all_to_all_single(got := torch.empty_like(own), own)
    assert got.tolist() == (10 * ranks + rank).tolist()
    dist.reduce_scatter(part := own.new_empty(1), list(own.split(1)))
    assert part.item() == 30 + 3 * rank
    dist.all_reduce(largest := own.bfloat16(), dist.ReduceOp.MAX)
    assert largest.tolist() == [20, 21, 22]
    dist.broadcast(second := own.clone(), 1)
    assert second.tolist() == [10, 11, 12]
    ring = [
        dist.P2POp(dist.isend, own, (rank + 1) % 3),
        dist.P2POp(dist.irecv, got, (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert got[0].item() == 10 * ((rank - 1) % 3)
    assert _moved(before)["nccl"] == 5


@pytest.mark.ranks(2)
def test_a_collective_races_until_it_is_waited_for():
    tensor = torch.ones(4, device="cuda")
    with fakegpu.expect_faults() as found:
        work = dist.all_reduce(tensor, async_op=True)
        tensor.sum()
        work.wait()
        tensor.sum()
    assert len(found) == 1
    assert "that an all-reduce on stream" in found[0]


@pytest.mark.ranks(2)
def test_ranks_that_make_different_calls_get_an_error():
    group = dist.new_group()
    with fakegpu.expect_faults() as found, pytest.raises(RuntimeError, match="NCCL"):
        dist.all_reduce(torch.ones(1 + dist.get_rank(), device="cuda"), group=group)
    assert "ranks make different calls" in found[0]
