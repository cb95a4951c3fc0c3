import pytest
import torch


@pytest.fixture
def both_passes():
    """Runs a function forward and backward, with a seeded upstream gradient, and returns all that it gives."""

    def run(fn, *args):
        out = fn(*args)
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
        return out, *torch.autograd.grad(out, leaves, upstream)

    return run


@pytest.fixture
def replayed():
    """Captures a function in a CUDA graph, changes its first argument, and returns what a replay gives."""

    def run(fn, *args):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            fn(*args)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = fn(*args)
        for _ in range(2):
            args[0].detach().normal_()
            graph.replay()
        return [result.detach() for result in results]

    return run
