"""Say which elements of a learner's result are wrong, and draw them."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from perfkit.checking.budget import Expected
from perfkit.checking.diagnosis import diagnose
from perfkit.checking.scoring import in_budgets, score, wrong_elements
from perfkit.kernel.emulator.activity import Activity
from perfkit.learn.exercises.faults import Fault, from_event
from perfkit.learn.exercises.launch import Launch
from perfkit.learn.exercises.text import Code
from perfkit.learn.figures import RIGHT, UNWRITTEN, WRONG, plot_elements
from perfkit.report.style import Plot


def wrong_values(
    results: Mapping[str, Tensor],
    expected: dict[str, Expected],
    launch: Launch,
    activity: Activity,
    code: Code,
) -> tuple[Fault, Plot] | None:
    """Describe and draw the wrong elements, if any. `results` has the launch's outputs, under `expected`'s keys."""
    arrays = {array.name: array for array in launch.named_arrays(activity) if not array.shared}
    states, counts, details, guesses, lines = {}, [], [], [], []
    for key, got in results.items():
        errors = in_budgets(got, expected[key])
        if score(errors).over_budget <= 1:
            continue
        name = next(name for name, tensor in launch.tensors.items() if tensor is got)
        wrong = wrong_elements(errors)
        # The launcher filled the output with NaN.
        unwritten = got.isnan() & (arrays[name].unwritten_bytes > 0)
        states[name] = torch.where(unwritten, UNWRITTEN, torch.where(wrong, WRONG, RIGHT)).numpy()
        counts.append(f"{int(wrong.sum()):,} of the {got.numel():,} elements of `{name}`")
        if unwritten.any():
            first = unwritten.nonzero()[0].tolist()
            details.append(
                f"No thread writes {int(unwritten.sum()):,} of them. The first is `{name}{first}`."
            )
        if (wrong := wrong & ~unwritten).any():
            first = wrong.nonzero()[0].tolist()
            found, truth = (tensor[tuple(first)].item() for tensor in (got, expected[key].truth))
            details.append(f"`{name}{first}` is {found:.6g}, and should be {truth:.6g}.")
            if got.isnan().any() and (arrays[name].atomics or arrays[name].read_bytes):
                details.append(f"`{name}` does not start at zero, so store to it and do not add to it.")
            elif got.isnan().any() and activity.doubts:
                cause = from_event(activity.doubts[0], launch, activity, code)
                details, lines = [*details, cause.headline, *cause.details], list(cause.lines)
            elif not unwritten.any() and len(results) == 1:
                # The picture shows where, and the size of the error says little to a newcomer.
                guesses.append(
                    re.split(r"Only |The error is spread", diagnose(key, got, expected))[0].strip()
                )
    if not states:
        return None
    # An exercise with one input is a reduction, which needs all of it.
    source, *others = arrays.values()
    if len(others) == 1 and source.read_bytes < source.bytes:
        read, size = (count // source.item_bytes for count in (source.read_bytes, source.bytes))
        details.append(f"`{source.name}` has {size:,} elements, and the threads read only {read:,} in all.")
    return Fault(
        f"Wrong: {' and '.join(counts)}.", details, lines, list(filter(None, guesses))
    ), plot_elements(states)
