"""Each private API of torch still does what perfkit counts on."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import perfkit
from perfkit.plumbing import torch_internals as internals


def test_no_other_module_reaches_into_torch():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|from torch\S* import _")
    users = [
        path.name for path in Path(perfkit.__file__).parent.rglob("*.py") if private.search(path.read_text())
    ]
    assert users == ["torch_internals.py"]


def test_transforms_and_batched_gradients_are_noticed():
    seen = []
    torch.vmap(lambda x: seen.append(internals.is_transforming()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(internals.is_transforming())
    x = torch.ones(2, requires_grad=True)
    (y := x.sin()).register_hook(lambda grad: seen.append(internals.is_batched_gradient(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert (seen, internals.is_transforming(), internals.is_batched_gradient(x)) == ([True] * 3, False, False)


def test_a_module_takes_other_weights_for_a_while_and_reports_those_that_it_assigns():
    module, state = nn.BatchNorm1d(2), {"weight": torch.zeros(2), "running_mean": torch.ones(2)}
    with internals.with_state(module, state):
        assert module.weight is state["weight"]
        module.running_mean = assigned = torch.full([2], 5.0)
    assert state["running_mean"] is assigned
    assert (module.weight.tolist(), module.running_mean.tolist()) == ([1, 1], [0, 0])


def test_a_dispatch_mode_sees_ops_with_their_schemas():
    class Names(internals.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert isinstance(op, internals.OpOverload)
            seen.extend(argument.name for argument in internals.arguments(op))
            return op(*args)

    seen, x = [], torch.ones(1, 1)
    with Names():
        assert internals.is_dispatch_mode_active()
        torch.mm(x, x)
    assert not internals.is_dispatch_mode_active()
    assert seen == ["self", "mat2"]
    assert internals.operator_name(torch.ops.aten.mm) == "aten.mm"


def test_the_profiler_sees_a_custom_op():
    @torch.library.custom_op("perfkit_tests::seen", mutates_args=())
    def seen(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    with internals.custom_ops_profiled(), torch.profiler.profile() as profiler:
        seen(torch.ones(1))
    assert "perfkit_tests::seen" in [event.name() for event in internals.raw_events(profiler)]


def test_batch_norms_and_dropouts_have_one_base_class_each():
    assert all(issubclass(kind, internals.BatchNorm) for kind in (nn.BatchNorm1d, nn.SyncBatchNorm))
    assert all(issubclass(kind, internals.Dropout) for kind in (nn.Dropout, nn.Dropout2d, nn.AlphaDropout))


def test_a_function_mode_can_be_switched_off():
    class Refuse(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *args, **kwargs):
            raise AssertionError

    with Refuse(), internals.DisableTorchFunction():
        total = torch.ones(2).sum().item()
    assert total == 2


def test_pytree_gives_leaves_with_their_paths():
    [(path, leaf)], _ = internals.pytree.tree_flatten_with_path({"a": [1]})
    assert (internals.pytree.keystr(path), leaf) == ("['a'][0]", 1)


def test_an_autograd_node_knows_the_gradient_that_it_takes():
    expected = internals.expected_gradient(
        torch.ones(3, dtype=torch.float64, requires_grad=True).sin().grad_fn, 0
    )
    assert (list(expected.shape), expected.dtype) == ([3], torch.float64)


def test_deterministic_mode_is_told():
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="my op"):
            internals.alert_not_deterministic("my op")
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_profiler_is_noticed_and_gives_its_events():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.ones(2).sin()
        assert internals.is_profiling()
    assert not internals.is_profiling()
    assert "aten::sin" in [event.name() for event in internals.raw_events(profiler)]


@pytest.mark.parametrize("original", [lambda x: x + 1, nn.ReLU()], ids=["function", "module"])
def test_a_compiled_callable_is_taken_apart_and_put_together(original):
    parts = internals.compiled_parts(torch.compile(original, backend="eager", fullgraph=True, dynamic=False))
    assert (parts[0], *parts[2:]) == (original, True, False)
    assert internals.compile_again(*parts)(torch.ones(1)) == original(torch.ones(1))
    assert internals.compiled_parts(original) is None
    assert internals.has_compiled()
    with internals.with_recompile_limit(77):
        assert internals.recompile_limit() == 77


def test_a_compiled_module_holds_the_original_by_this_name():
    assert list(dict(torch.compile(nn.ReLU(), backend="eager").named_children())) == [
        internals.COMPILED_CHILD
    ]


@pytest.mark.slow
def test_generated_code_is_imported_under_this_name():
    code = "import torch._inductor.runtime.compile_tasks as tasks; print(tasks.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith(
        internals.GENERATED_MODULES
    )


def test_a_custom_op_is_found_by_its_name_and_has_a_body():
    def body(x: torch.Tensor) -> torch.Tensor:
        return -x

    op = torch.library.custom_op("internals::negate", body, mutates_args=())
    assert internals.custom_ops_among({"internals", "negate"}) == [("internals::negate", op)]
    assert internals.custom_op_body(op) is body


def test_a_modules_members_are_listed_and_replaced():
    module = nn.Sequential(nn.BatchNorm1d(2))
    module.register_forward_hook(print)
    assert [name for name, _ in internals.module_members(module)] == ["training", "0", "hook"]
    internals.replace_members(module[0], torch.ones_like, None)
    internals.replace_members(module, None, lambda child: nn.Sequential(child))
    assert module[0][0].running_mean.tolist() == [1, 1]


@pytest.mark.gpu
def test_the_quick_device_and_stream_are_the_current_ones():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_gpu() == torch.cuda.current_device()
        assert internals.current_raw_stream(internals.current_gpu()) == stream.cuda_stream


@pytest.mark.parametrize("dim", [-1, 0])
def test_the_running_backward_of_a_softmax_is_noticed(dim):
    seen = []

    def unpack(tensor):
        seen.append(internals.dim_of_running_softmax_backward())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        torch.ones(2, 3, requires_grad=True).softmax(dim).sin().sum().backward()
    assert seen == [None, dim]


def test_products_of_8_bit_matrices_have_wide_results():
    twos, scale = torch.full((32, 32), 2), torch.ones(())
    whole = internals.int8_product(twos.to(torch.int8), twos.to(torch.int8).T)
    small = twos.to(torch.float8_e4m3fn)
    floating = internals.float8_product(small, small.T, scale)
    assert (whole.dtype, floating.dtype) == (torch.int32, torch.bfloat16)
    assert whole.unique().tolist() == floating.unique().tolist() == [128]


def test_only_a_node_that_accumulates_has_a_leaf():
    x = torch.ones(2, requires_grad=True)
    node = x.sin().grad_fn
    assert internals.leaf_of(node.next_functions[0][0]) is x
    assert internals.leaf_of(node) is None


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_tracer_and_a_dispatch_mode_record_ops():
    seen = []

    def note(x):
        seen.append(internals.is_recording_ops())
        return x + 1

    note(torch.ones(1))
    torch.jit.trace(note, torch.ones(1), check_trace=False)
    with FlopCounterMode(display=False):
        note(torch.ones(1))
    assert seen == [False, True, True]
