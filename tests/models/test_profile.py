"""pk.profile, on the CPU and on a GPU. The attribution of kernels is also rehearsed on made-up events."""

import copy
import json
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import DeviceType
from torch.utils.flop_counter import FlopCounterMode

import perfkit as pk
from perfkit.device import Limits
from perfkit.models.profile.of_torch import entries
from perfkit.models.profile.work import count_work
from perfkit.timing.by_op import BETWEEN, RUN, TO_GPU, TO_HOST, Call, Run, attribute
from perfkit.timing.records import LostRecordsError


def small_net():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3), nn.Dropout()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 12 * 12, 10)).eval()


def images():
    return torch.randn(2, 3, 16, 16)


def by_op(profile):
    return profile.df.set_index("op")


def test_ops_are_named_as_the_model_calls_them_and_flops_are_torchs():
    model, x = small_net(), images()
    table = by_op(pk.profile(model, (x,)))
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert table.calls[["conv2d", "batch_norm", "relu_", "linear"]].tolist() == [2, 1, 1, 1]
    assert not {"convolution", "addmm"} & set(table.index)
    assert table.flops.sum() == counter.get_total_flops()
    assert table.flops["linear"] == 2 * 2 * 1152 * 10
    assert table.share.sum() == pytest.approx(1)
    with torch.inference_mode():
        assert pk.profile(model, (x,)).df.flops.sum() == counter.get_total_flops()


def test_time_outside_any_op_is_not_lost():
    profile = pk.profile(lambda x: (time.sleep(0.02), x.neg()), (images(),), repeats=1)
    assert by_op(profile).ms[BETWEEN] >= 20
    assert "neg takes" in profile.headline


def test_a_training_step_is_profiled_and_leaves_the_model_as_it_was():
    model, x = small_net().train(), images()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    table = by_op(pk.profile(lambda x: model(x).sum().backward(), (x,), repeats=1))
    assert table.flops["convolution_backward"] > table.flops["conv2d"] > 0
    assert "training mode" in repr(pk.profile(model, (x,), repeats=1))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(weight.grad is None for weight in model.parameters())


def test_attention_has_flops_whether_or_not_it_is_fused():
    layer, x = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True), torch.randn(2, 8, 32)
    expected = 2 * 16 * (4 * 32 * 32 + 2 * 32 * 64) + 4 * 16 * 8 * 32
    assert [pk.profile(layer.train(mode), (x,), repeats=1).df.flops.sum() for mode in (True, False)] == [
        expected
    ] * 2
    q = torch.randn(1, 2, 8, 16)
    causal = pk.profile(F.scaled_dot_product_attention, (q, q, q), {"is_causal": True}, repeats=1)
    assert causal.df.flops.sum() == 4 * q.numel() * 8 / 2


def test_a_limit_counts_only_the_bytes_that_must_move():
    x, table, rows = torch.randn(64, 32), torch.randn(1000, 32), torch.arange(4)
    work = count_work(lambda: (x + x[:1].expand(64, 32), F.embedding(rows, table), x.t()))
    moved = {call.op: (call.traffic.read_bytes, call.traffic.written_bytes) for call in work}
    assert moved["embedding"] == (4 * 32 * 4 + rows.nbytes, 4 * 32 * 4)
    assert moved["add"] == (x.nbytes, x.nbytes)
    assert moved["t"] == (0, 0)


def test_an_update_in_place_and_grouped_query_attention_are_counted():
    cache, new, at = torch.zeros(100, 8), torch.ones(3, 8), torch.tensor([1, 2, 2])
    (update,) = count_work(lambda: cache.index_copy_(0, at, new))
    assert (update.traffic.read_bytes, update.traffic.written_bytes) == (new.nbytes + at.nbytes, 2 * 8 * 4)

    def step(q, k):
        F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True).sum().backward()

    q, k = (torch.randn(1, heads, 8, 16, requires_grad=True) for heads in (4, 2))
    assert pk.profile(step, (q, k), repeats=1).df.flops.sum() == 3 * 4 * q.numel() * 8 / 2


def test_it_is_saved_shown_and_plotted_with_a_users_text_kept_as_text(tmp_path):
    model = small_net()
    model.__name__ = "<b>$a$"
    profile = pk.profile(model, (images(),), repeats=1)
    loaded = pk.Profile.load(profile.save(tmp_path / "profile.json"))
    assert loaded.df.equals(profile.df)
    assert profile.provenance.startswith("Measured now on CPU")
    assert "Recorded on CPU" in str(loaded)
    assert "&lt;b&gt;$a$" in loaded._repr_html_()
    assert loaded.plot().get_suptitle().startswith(r"<b>\$a\$")
    (tmp_path / "newer.json").write_text(json.dumps({"format": "perfkit-profile", "version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        pk.Profile.load(tmp_path / "newer.json")


def test_bad_arguments_are_refused():
    model, x = small_net(), images()
    with pytest.raises(TypeError, match="args is a tuple"):
        pk.profile(model, x)
    with pytest.raises(ValueError, match="repeats"):
        pk.profile(model, (x,), repeats=0)
    with pytest.raises(TypeError, match="provider is for an ONNX file"):
        pk.profile(model, (x,), provider="CPUExecutionProvider")
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="already running"):
        pk.profile(model, (x,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_file_has_the_flops_of_its_graph_and_says_which_provider_ran(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    # 16 channels, so that ONNX Runtime pads none to fill its vectors.
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Linear(14, 5), nn.Flatten(), nn.Linear(1120, 3))
    x, path = images(), tmp_path / "net.onnx"
    torch.onnx.export(model.eval(), (x,), path, dynamo=False)
    profile = pk.profile(path, (x,))
    assert profile.df.flops.sum() == pk.profile(model, (x,)).df.flops.sum()
    assert profile.df.ms.sum() == pytest.approx(profile.wall_us / 1000)
    assert set(profile.df.device) == {"cpu"}
    if "CUDAExecutionProvider" not in runtime.get_available_providers():
        assert "CUDAExecutionProvider was asked for" in repr(
            pk.profile(path, (x,), provider="CUDAExecutionProvider")
        )
    with pytest.raises(ValueError, match="takes the inputs"):
        pk.profile(path, (x, x))
    with pytest.raises(FileNotFoundError, match="no ONNX file"):
        pk.profile(tmp_path / "absent.onnx", (x,))


def event(name, start_us, end_us, number, link=0, gpu=False, thread=1, annotation=False):
    fields = {
        "name": name,
        "start_ns": start_us * 1000,
        "end_ns": end_us * 1000,
        "correlation_id": number,
        "linked_correlation_id": link,
        "device_type": DeviceType.CUDA if gpu else DeviceType.CPU,
        "device_index": 0,
        "start_thread_id": thread,
        "is_user_annotation": annotation,
    }
    return SimpleNamespace(**{field: lambda value=value: value for field, value in fields.items()})


def gpu_trace():
    """Ops and CUDA's calls are numbered apart, so their numbers collide."""
    return [
        event("marker", 0, 1, 1, gpu=True),
        event(RUN, 10, 900, 1, annotation=True),
        event(RUN, 100, 800, 1, gpu=True, annotation=True),
        event("aten::linear", 20, 60, 2),
        event("aten::addmm", 25, 55, 3),
        event("cudaLaunchKernel", 30, 35, 2, link=3),
        event("Memset (Device)", 95, 100, 3, link=3, gpu=True),
        event("gemm", 100, 200, 2, link=3, gpu=True),
        event("cuLaunchKernel", 70, 75, 4),
        event("void mine<float>(float*)", 190, 230, 4, gpu=True),  # overlaps the product by 10
        event("aten::view", 80, 82, 4),
        event("aten::to", 90, 300, 5),
        event("Memcpy DtoH (Device -> Pageable)", 240, 260, 5, link=5, gpu=True),
        event("aten::sort", 310, 400, 6),
        event("autograd::engine::evaluate_function: MmBackward0", 410, 480, 7, thread=2),
        event("aten::mm", 420, 470, 8, thread=2),
        event("gemm", 700, 750, 6, link=8, gpu=True),
        event("marker", 910, 911, 7, gpu=True),
    ]


def made_up_limits():
    mixes = dict.fromkeys(["read", "read 2, write 1", "copy", "read 1, write 2", "write"], (21, 21))
    return Limits(gpu="made up", total_bytes=[1, 10**6], stream_us=mixes, tflops={})


def test_each_kernel_goes_to_the_outermost_op_that_launched_it():
    (run,) = attribute(gpu_trace(), on_gpu=True)
    x = torch.randn(8, 8)
    work = count_work(lambda: (F.linear(x, x), x.view(64), x.sort(), x.mm(x)))
    work = [call._replace(device=torch.device("cuda")) if call.traffic.flops else call for call in work]
    found = entries(run, work, True, made_up_limits())
    assert {(entry.op, entry.device): entry.us for entry in found} == {
        ("linear", "cuda"): 105,
        ("mine", "cuda"): 30,
        (TO_HOST, "cuda"): 20,
        ("sort", "cpu"): 90,
        ("mm", "cuda"): 50,
    }
    profile = pk.profile(torch.neg, (x,), repeats=1).model_copy(update={"entries": found, "wall_us": 900})
    for finding in (
        "linear runs at 20% of",
        "On the CPU, for 0.090 ms: sort",
        "GPU: 1, for 0.020",
        "waits for",
    ):
        assert finding in repr(profile)
    assert len(profile.plot().axes[0].get_legend().get_texts()) == 4


def test_a_sum_of_gradients_has_a_limit_although_it_is_not_in_place_while_counted():
    x = torch.randn(8, 8, requires_grad=True)
    work = count_work(lambda: (x.sin() + x.cos()).sum().backward())
    work = [call._replace(device=torch.device("cuda")) for call in work if call.op.startswith("add")]
    run = Run(100, [Call("add", 0, 30), Call("add_", 0, 40)])
    assert [entry.limit_us for entry in entries(run, work, True, made_up_limits())] == [21, 21]


def test_a_kernel_that_the_profiler_dropped_is_noticed():
    with pytest.raises(LostRecordsError):
        attribute([record for record in gpu_trace() if "mine" not in record.name()], on_gpu=True)


@pytest.mark.gpu
def test_kernel_time_adds_up_to_measures():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Linear(126, 512))
    model, x = model.cuda().eval().requires_grad_(False), torch.randn(32, 64, 128, 128, device="cuda")
    profile = pk.profile(model, (x,))
    print(profile)
    table = by_op(profile)
    assert sorted(table.index) == ["batch_norm", "conv2d", "linear", "relu"]
    assert set(table.device) == {"cuda"}
    assert 1000 * table.ms.sum() == pytest.approx(
        pk.measure(lambda: model(x), cache="warm").device_us, rel=0.1
    )
    shares = {entry.op: entry.limit_us / entry.us for entry in profile.entries}
    assert 0.6 < shares["relu"] < 1.2
    assert all(0.01 <= share <= 1.2 for share in shares.values())


@pytest.mark.gpu
def test_copies_and_an_op_on_the_cpu_are_reported():
    profile = pk.profile(
        lambda x: x.neg().cpu().neg().cuda().exp(), (torch.randn(1 << 18).cuda(),), limit=False
    )
    print(profile)
    assert {(row.op, row.device): row.calls for row in profile.df.itertuples()} == {
        ("neg", "cuda"): 1,
        (TO_HOST, "cuda"): 1,
        ("neg", "cpu"): 1,
        (TO_GPU, "cuda"): 1,
        ("exp", "cuda"): 1,
    }
    assert "On the CPU" in repr(profile)


@pytest.mark.gpu
def test_a_backward_pass_and_a_kernel_of_ones_own_are_seen():
    kernel = pk.Kernel("__global__ void bump(float* x) { x[threadIdx.x] += 1; }", "bump")

    def step(x):
        x.mm(x).sum().backward()
        kernel(x.grad, grid=1, block=32)

    profile = pk.profile(step, (torch.randn(256, 256, device="cuda", requires_grad=True),), limit=False)
    print(profile)
    assert by_op(profile).calls[["mm", "bump"]].tolist() == [3, 1]
    assert by_op(profile).flops["mm"] == 3 * 2 * 256**3
