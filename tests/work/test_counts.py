"""The bytes and FLOPs behind the limit, for ops as people write them. Every count is derived by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import perfkit as pk
from perfkit.device import Limits, Traffic
from perfkit.device.limits import MIXES
from perfkit.plumbing.torch_internals import is_dispatch_mode_active
from perfkit.sweep.limit import case_limit

FLOAT8 = torch.float8_e4m3fn
RATES = {"float32": 1.0, "bfloat16": 10.0, "float8": 20.0, "int8": 40.0}
# Memory costs next to nothing here, so a product's limit shows which rate it was given.
LIMITS = Limits(gpu="", total_bytes=[2**40], stream_us={mix: [1e-9] for mix in MIXES}, tflops=RATES)


def limit(reference, *args, dtype="float32", **fields):
    op = pk.Op("op", lambda dtype, device: args, reference, {"mine": reference}, [{}], **fields)
    return case_limit(op, reference, args, dtype, LIMITS)


def counts(reference, *args, **fields):
    return limit(reference, *args, **fields)["traffic"]


def too_large(reference):
    """Return `reference` as it is on a GPU that it does not fit on."""

    def fn(*args):
        if not args[0].is_meta:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return reference(*args)

    return fn


def randn(*shape, grad=False, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=grad)


def adam(weight, grad, mean, square):
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    weight -= 1e-3 * mean / (square.sqrt() + 1e-8)


def adam_by_lists(weight, grad, mean, square):
    torch._foreach_lerp_([mean, square], [grad, grad * grad], 0.1)
    torch._foreach_addcdiv_([weight], [mean], [square.sqrt()])


def fused_adam(weight, grad, mean, square):
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0, "eps": 1e-8}
    state = [mean], [square], [], [torch.ones(())]
    torch._fused_adam_([weight], [grad], *state, **settings, amsgrad=False, maximize=False)


@pytest.mark.parametrize("step", [adam, adam_by_lists, fused_adam])
@pytest.mark.parametrize("inplace", [(0, 2, 3), ()])
def test_an_optimizer_step_reads_four_tensors_and_writes_three(step, inplace):
    assert counts(step, *(torch.rand(100) for _ in range(4)), inplace=inplace) == {
        "forward": Traffic(1600, 1200)
    }


def by_index(cache, at, new):
    cache[:, at] = new


def by_slice(cache, at, new):
    cache[:, 5:8] = new


@pytest.mark.parametrize(
    ("update", "read"),
    [
        (by_index, 24),
        (by_slice, 0),
        (lambda cache, at, new: cache.index_copy_(1, at, new), 24),
        (lambda cache, at, new: cache.scatter_(1, at[None, :, None].expand_as(new), new), 24),
        (lambda cache, at, new: cache.index_add_(1, at, new), 24 + 192),
        (lambda cache, at, new: torch.neg(new, out=cache[:, :3]), 0),
    ],
)
def test_a_cache_update_writes_only_its_rows(update, read):
    args = randn(2, 100, 8), torch.tensor([5, 9, 70]), randn(2, 3, 8)
    assert counts(update, *args, inplace=[0]) == {"forward": Traffic(192 + read, 192)}


def test_what_was_just_written_is_not_read_from_memory():
    def append_and_sum(cache, new):
        cache[9] = new
        return cache[:10].sum(0)

    assert counts(append_and_sum, randn(100, 8), randn(8), inplace=[0])["forward"] == Traffic(320, 64)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda table, at: F.embedding(at, table),
        lambda table, at: table[at],
        lambda table, at: table.index_select(0, at),
        lambda table, at: table.gather(0, at[:, None].expand(-1, 8)),
        lambda table, at: (table.double() * 2)[at].float(),
    ],
)
@pytest.mark.parametrize("wrap", [lambda fn: fn, too_large])
def test_a_lookup_reads_each_distinct_row_once_and_its_gradient_is_dense(lookup, wrap):
    found = counts(wrap(lookup), randn(100, 8, grad=True), torch.tensor([7, 3, 7, 99]))
    assert found == {"forward": Traffic(3 * 32 + 32, 4 * 32), "backward": Traffic(4 * 32 + 32, 3200)}


@pytest.mark.parametrize(
    ("fn", "read", "written"),
    [
        (lambda x: x[:, :4].contiguous(), 40, 40),
        (lambda x: x[::2] + 1, 50, 50),
        (lambda x: x[1:] - x[:-1], 100, 90),
        (lambda x: x[:2, :5] * x[:2, 3:8], 16, 10),
        (lambda x: x[[0, -10, 3], [1, 1, 2]], 2, 3),
        (lambda x: x[torch.eye(10, dtype=torch.bool)], 10, 10),
        (lambda x: x.take(torch.tensor([5, 5, 6])), 2, 3),
        (lambda x: x.gather(1, torch.tensor([[0, 0], [0, 1]])), 3, 4),
        (lambda x: x[[1, 2]] + x[[2, 3]], 30, 20),
        (lambda x: F.embedding_bag(torch.tensor([[1, 2], [2, 3]]), x, mode="sum"), 30, 20),
        (lambda x: x.log_softmax(1).gather(1, torch.zeros(10, 1, dtype=torch.long)), 100, 10),
        (torch.tril, 55, 100),
        (lambda x: torch.where(x > 0, x, 0), 100, 100),
        (lambda x: F.conv2d(x[None], torch.ones(1, 1, 1, 1), stride=2), 25, 25),
        (lambda x: x.T, 0, 0),
    ],
)
def test_only_the_elements_that_matter_are_read(fn, read, written):
    found = counts(fn, randn(10, 10))["forward"]
    assert (found.read_bytes, found.written_bytes) == (4 * read, 4 * written)


def test_an_argument_that_gives_only_its_shape_is_not_read():
    assert counts(lambda x, like: x + torch.ones_like(like), randn(1), randn(50))["forward"] == Traffic(
        4, 200
    )


def future(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu(1)


MASKINGS = {
    "masked_fill": lambda s: s.masked_fill(future(s), -torch.inf).softmax(-1),
    "in place": lambda s: s.masked_fill_(future(s), -1e9).softmax(-1),
    "where": lambda s: torch.where(~future(s), s, -torch.inf).softmax(-1),
    "added": lambda s: (s + torch.full((16, 16), -torch.inf, device=s.device).triu(1)).softmax(-1),
    "multiplied": lambda s: s * (~future(s)).float(),
    "tril": torch.tril,
    "with dropout": lambda s: F.dropout(s.masked_fill(future(s), -torch.inf).double().softmax(-1)).float(),
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("wrap", [lambda fn: fn, too_large])
def test_plain_causal_attention_needs_only_the_lower_triangle(masking, wrap):
    q, k, v = (randn(2, 3, 16, 8, grad=True) for _ in range(3))
    found = counts(wrap(lambda q, k, v: MASKINGS[masking](q @ k.mT / 8) @ v), q, k, v)
    flops = 2 * 2 * 6 * (16 * 17 // 2) * 8
    assert found == {
        "forward": Traffic(3 * q.nbytes, q.nbytes, flops),
        "backward": Traffic(4 * q.nbytes, 3 * q.nbytes, 2 * flops),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_fused_causal_attention_counts_half_with_grouped_heads_too(device, kv_heads):
    options = {"dtype": torch.bfloat16, "device": device, "requires_grad": True}
    q, k, v = (torch.randn(2, heads, 128, 64, **options) for heads in (4, kv_heads, kv_heads))
    found = counts(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), q, k, v
    )
    inputs, flops = q.nbytes + 2 * k.nbytes, 2 * 2 * 8 * (128 * 128 // 2) * 64
    assert found == {
        "forward": Traffic(inputs, q.nbytes, flops),
        "backward": Traffic(q.nbytes + inputs, inputs, 2 * flops),
    }


@pytest.mark.parametrize(
    "attention",
    [
        F.scaled_dot_product_attention,
        lambda q, k, v, seen: (q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ v,
    ],
)
def test_keys_that_are_masked_throughout_are_not_read(attention):
    q, k, v, seen = randn(1, 2, 1, 8), randn(1, 2, 64, 8), randn(1, 2, 64, 8), torch.arange(64)[None] < 16
    found = counts(attention, q, k, v, seen)["forward"]
    assert found.flops == 2 * 2 * 2 * 16 * 8
    assert 2 * k.nbytes / 4 < found.read_bytes <= 2 * k.nbytes / 4 + q.nbytes


def test_two_masks_leave_what_both_keep():
    def attention(q, padding):
        return (q @ q.T).masked_fill(future(q), -1e9).masked_fill(padding, -1e9).softmax(-1) @ q

    assert counts(attention, randn(4, 8), torch.arange(4) >= 2)["forward"].flops == 2 * 2 * 7 * 8


@pytest.mark.parametrize(
    "between", [F.relu, F.dropout, lambda h: torch.where(h > 0, h, 0), lambda h: h * (h > 0)]
)
def test_zeros_that_depend_on_the_data_are_no_mask(between):
    found = counts(lambda x, w: between(between(x) @ w) @ w, randn(16, 8, grad=True), randn(8, 8, grad=True))
    assert [each.flops for each in found.values()] == [2 * 2 * 16 * 64, 4 * 2 * 16 * 64]


def scaled_mm(a, b):
    one = torch.ones(())
    return torch._scaled_mm(a.view(FLOAT8), b.view(FLOAT8).T, one, one, out_dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("product", "dtypes", "rate"),
    [
        (scaled_mm, (FLOAT8, FLOAT8), "float8"),
        (scaled_mm, (torch.uint8, torch.uint8), "float8"),
        (lambda a, b: a.view(FLOAT8).float() @ b.view(FLOAT8).float().T, (torch.uint8,) * 2, "float8"),
        (lambda a, b: (a.float() * torch.ones(32, 1)) @ (b.float() * 0.5).T, (FLOAT8, FLOAT8), "float8"),
        (lambda a, b: a.to(FLOAT8).float() @ b.float(), (torch.bfloat16, FLOAT8), "float8"),
        (torch._int_mm, (torch.int8, torch.int8), "int8"),
        (lambda a, b: a.int() @ b.int(), (torch.int8, torch.int8), "int8"),
        (lambda a, b: a @ b.to(a.dtype), (torch.bfloat16, torch.int8), "bfloat16"),
        (lambda a, b: a.float() @ b, (torch.bfloat16, torch.float32), "bfloat16"),
    ],
)
def test_a_product_is_rated_by_what_its_factors_were_before_any_upcast(product, dtypes, rate):
    found = limit(product, *(torch.ones(32, 32).to(dtype) for dtype in dtypes), dtype="bfloat16")
    assert found["limit_us"]["forward"] == pytest.approx(2 * 32**3 / RATES[rate] / 1e6)


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


@pytest.mark.parametrize(
    ("fn", "saved", "is_guess"),
    [
        (lambda x, w: x * 2 + w, 0, False),
        (lambda x, w: F.gelu(x) + w, 640, False),
        (lambda x, w: x * w, 640 + 64, False),
        (lambda x, w: x.softmax(-1) + w, 640, True),
        (rms_norm, 640 + 64, True),
        (lambda x, w: F.relu(x + w), 160 // 8, True),  # a bit for each element
    ],
)
def test_a_backward_pass_reads_the_least_that_gives_its_result(fn, saved, is_guess):
    args = randn(10, 16, grad=True), randn(16, grad=True)
    found = limit(fn, *args)
    assert found["traffic"]["backward"] == Traffic(640 + saved, 640 + 64)
    assert ["backward_reads" in note for note in found["limit_notes"]] == [True] * is_guess
    declared = limit(fn, *args, backward_reads=lambda x, w: [w])
    assert (declared["traffic"]["backward"].read_bytes, declared["limit_notes"]) == (640 + 64, [])


def test_products_that_are_recomputed_or_thrown_away_do_not_count():
    x, w = randn(16, 8, grad=True), randn(8, 8, grad=True)
    again = counts(lambda x, w: checkpoint(lambda: (x @ w).sin(), use_reentrant=False), x, w)
    assert [each.flops for each in again.values()] == [2 * 16 * 64, 2 * 2 * 16 * 64]
    assert counts(lambda x, w: (x @ w)[-1].clone(), x, w)["forward"].flops == 2 * 64


def test_a_sparse_gradient_has_only_its_rows():
    found = counts(nn.Embedding(100, 8, sparse=True), torch.tensor([7, 3, 7]))
    assert found["backward"].written_bytes == 2 * 32


def test_a_kernel_that_torch_cannot_see_is_charged_its_arguments_and_called_a_guess():
    def launch(x):
        out = torch.empty_like(x)
        out.numpy()[:] = x.numpy()
        return out

    found = limit(launch, randn(100))
    assert found["traffic"] == {"forward": Traffic(400, 400)}
    assert "cannot see" in found["limit_notes"][0]
    stated = {"read_bytes": 8, "written_bytes": 4, "flops": 0}
    assert limit(launch, randn(100), work=lambda x: stated)["limit_notes"] == []


def test_a_reference_that_cannot_be_traced_is_charged_its_arguments_too():
    def untraceable(x):
        if is_dispatch_mode_active():
            raise RuntimeError("as flex_attention does")
        return x.sin()

    found = limit(untraceable, randn(100, grad=True))
    assert found["traffic"] == {"forward": Traffic(400, 400), "backward": Traffic(400, 400)}
    assert len(found["limit_notes"]) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_counting_leaves_compiled_code_as_it_was():
    calls, q = [], randn(1, 1, 128, 16)
    compiled = torch.compile(
        lambda x: x.sin(), backend=lambda graph, _: lambda x: calls.append(1) or graph(x)
    )
    assert counts(compiled, q) == {"forward": Traffic(q.nbytes, q.nbytes)}
    compiled(q)
    assert calls == [1]
    assert limit(lambda q: flex_attention(q, q, q), q)["limit_notes"]
    assert flex_attention(q, q, q).shape == q.shape


def test_a_result_that_is_assigned_in_parts_reads_its_whole_gradient():
    def swapped(x):
        out = torch.empty_like(x)
        out[:5], out[5:] = -x[5:], x[:5]
        return out

    assert counts(swapped, randn(10, grad=True)) == {"forward": Traffic(40, 40), "backward": Traffic(40, 40)}


def test_what_an_op_states_replaces_only_that_count():
    x = randn(8, 8, grad=True)
    work = {"flops": 2e6, "dtype": torch.bfloat16, "backward": {"read_bytes": torch.tensor(7)}}
    found = limit(lambda x: x @ x, x, work=lambda x: work)
    assert found["traffic"] == {
        "forward": Traffic(256, 256, 2_000_000),
        "backward": Traffic(7, 256, 4 * 8**3),
    }
    assert found["limit_us"]["forward"] == pytest.approx(2 / RATES["bfloat16"])


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda x: 400, "must give a dict, not a int"),
        (lambda x: {"bytes": 400}, "gives 'bytes'. Its keys are read_bytes, written_bytes"),
        (lambda x: {"backward": {"flops": -1}}, "0 or more for flops, not -1"),
        (lambda x: {"read_bytes": x}, "not a tensor of shape [4]"),
        (lambda x: {"flops": 1, "forward": {}}, "beside 'forward'"),
        (lambda x: {"dtype": "fp8"}, "the dtype 'fp8'"),
        (lambda rows, cols: {}, "work raised TypeError"),
    ],
)
def test_a_mistake_in_the_stated_work_is_named_even_with_no_gpu(work, message):
    op = pk.Op("op", lambda dtype, device: randn(4), torch.sin, {"mine": torch.sin}, [{}], work=work)
    assert message in pk.sweep(op, device="cpu", check=False, progress=False).rows[0].message


def test_stated_work_is_a_function_and_is_part_of_the_code():
    def op(work):
        return pk.Op("op", lambda dtype, device: randn(4), torch.sin, {"mine": torch.sin}, [{}], work=work)

    with pytest.raises(TypeError, match="work must be a function"):
        op({"flops": 1})
    assert (
        len({op(work).source_hash() for work in (None, lambda x: {"flops": 1}, lambda x: {"flops": 2})}) == 3
    )


@pytest.mark.gpu
def test_8_bit_rates_are_measured_where_the_gpu_has_them():
    capability, rates = torch.cuda.get_device_capability(), pk.limits().tflops
    assert ("float8" in rates) == (capability >= (8, 9))
    assert "int8" in rates or capability < (8, 0)
    assert all(rate > 0 for rate in rates.values())


def test_an_expert_that_gets_no_token_is_not_read():
    def experts(x, weights, chosen):
        out = x.new_zeros(8, 5)
        for expert, weight in enumerate(weights):
            out[chosen == expert] = x[chosen == expert] @ weight
        return out

    work = counts(experts, randn(8, 4, grad=True), randn(16, 4, 5, grad=True), torch.arange(8) % 2)
    assert work["forward"].read_bytes == 4 * (8 * 4 + 2 * 4 * 5) + 8 * 8
    assert work["backward"].read_bytes == work["forward"].read_bytes + 4 * 8 * 5


@pytest.mark.parametrize("pages", [[[0, 1, 2, 3], [4, 5, 6, 7]], [[0, 0, 0, 0], [4, 5, 6, 0]]])
def test_cache_pages_past_the_end_of_a_sequence_are_not_read(pages):
    def decode(q, keys, values, pages, lengths):
        k, v = (cache[pages].view(2, 1, 64, 8) for cache in (keys, values))
        return F.scaled_dot_product_attention(q, k, v, (torch.arange(64) < lengths).view(2, 1, 1, 64))

    caches, pages = (randn(20, 16, 8), randn(20, 16, 8)), torch.tensor(pages)
    work = counts(decode, randn(2, 1, 1, 8), *caches, pages, torch.tensor([[16], [48]]))["forward"]
    assert 0 < work.read_bytes - 2 * 4 * 64 * 8 <= 4 * 2 * 8 + pages.nbytes


def test_tokens_that_the_loss_ignores_need_no_logits():
    targets = torch.tensor([3, 1] + [-100] * 6)
    for work in counts(F.cross_entropy, randn(8, 500, grad=True), targets).values():
        assert 0 < work.read_bytes - 4 * 2 * 500 <= targets.nbytes + 4
    work = counts(
        lambda x, w, y: F.cross_entropy(x @ w, y), randn(8, 4, grad=True), randn(4, 500, grad=True), targets
    )
    assert (work["forward"].flops, work["backward"].flops) == (2 * 2 * 4 * 500, 4 * 2 * 4 * 500)


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
@pytest.mark.parametrize("groups", [1, 2, 8])
def test_each_gradient_of_a_convolution_takes_the_flops_of_its_forward_pass(convolve, groups):
    x, weight = randn(2, 8, 9, 9, grad=True), randn(8, 8 // groups, 3, 3, grad=True)
    work = counts(lambda x, weight: convolve(x, weight, groups=groups), x, weight)
    assert work["backward"].flops == 2 * work["forward"].flops > 0


@pytest.mark.parametrize(
    ("reference", "elements"),
    [
        (lambda x: F.interpolate(x, scale_factor=0.25), 8 * 8),
        (lambda x: F.interpolate(x, scale_factor=0.125, mode="bilinear"), 4 * 4 * 4),
        (lambda x: F.interpolate(x, scale_factor=2), 32 * 32),
        (lambda x: F.grid_sample(x, torch.zeros(1, 1, 1, 2), align_corners=False), 4),
        (lambda x: F.max_pool2d(x, 1, 2), 16 * 16),
        (lambda x: F.avg_pool2d(x, 2), 32 * 32),
        (lambda x: F.pad(x, (-8, -8)), 32 * 16),
        (lambda x: x[0, 0].diag(), 32),
        (lambda x: x[0, 0].trace(), 32),
        (lambda x: x.slice_scatter(torch.ones(1, 1, 8, 32), 2, 0, 8), 24 * 32),
        (lambda x: torch.addmm(x[0, 0], x[0, 0, :, :1], torch.ones(1, 32), beta=0), 32),
    ],
)
def test_an_op_that_skips_elements_does_not_read_them(reference, elements):
    assert counts(reference, randn(1, 1, 32, 32))["forward"].read_bytes == 4 * elements
