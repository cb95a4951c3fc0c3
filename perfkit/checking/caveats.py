"""Say what a check could not show, and why: weak inputs, a random reference, or weights that do not pair up."""

from collections.abc import Collection

from perfkit.checking.budget import Expected
from perfkit.checking.calls import Call
from perfkit.checking.evidence import Evidence, evidence_in, untested_tensors
from perfkit.checking.primitives import finite, rms, typical_size, weighted_rms
from perfkit.checking.reference import Reference
from perfkit.checking.tensors import Tensors
from perfkit.plumbing.words import first_few

_PASS_THE_NOISE = "Pass the mask or the noise in args, so that both sides use the same."
UNSEEDED = (
    "Nothing was tested: the reference is random or keeps state, and torch's seed does not repeat it. "
    f"{_PASS_THE_NOISE}"
)
ANOTHER_DRAW = (
    "Nothing was tested: the reference is random, and the function differs from it as much as another draw does. "
    f"{_PASS_THE_NOISE}"
)
OTHER_TIES = (
    "The calling convention is not checked, since the function breaks ties in another way than the reference."
)


def evidence(reference: Reference, expected: dict[str, Expected]) -> dict[str, Evidence]:
    """Return what a match with each result would prove."""
    found: dict[str, Evidence] = {}
    for name, want in expected.items():
        ignored = reference.arguments.ignored.get(name)
        if ignored is not None and ignored.numel() and ignored.all():
            found[name] = "none"
        elif want.selection and want.selection.all_tied:
            found[name] = "ties"
        elif name.startswith("grad ") and want.truth.numel() and not want.truth.any():
            found[name] = "zero"
        else:
            found[name] = evidence_in(want.truth if ignored is None else want.truth[~ignored], want.dtype)
    return found


def of_case(reference: Reference, expected: dict[str, Expected], found: dict[str, Evidence]) -> list[str]:
    """Return warnings about the case itself, which hold for every function that is checked on it."""
    caveats = untested_tensors(found)
    if reference.arguments.wants_grad and not reference.upstream:
        caveats.append("No gradient is checked: no output of the reference requires grad.")
    caveats += [
        f"{name}: the reference rounds it though given float64, so the truth is no more exact than that."
        for name in reference.narrowed
    ]
    for name, want in expected.items():
        if found[name] != "values" or want.selection:
            continue
        # Where the truth is zero, the budget is compared with the size of the other elements.
        sizes = want.truth.double().abs()
        sizes = sizes.where(sizes > 0, typical_size(sizes))
        loose = want.budget > sizes / 4
        if not want.truth.is_floating_point() and (count := int((loose & (want.budget > 4)).sum())):
            caveats.append(
                f"{name}: {count:,} of {loose.numel():,} elements are barely tested, since rounding can change "
                "them by much, and they are not the indices of a topk, sort, max or min."
            )
        elif weighted_rms(loose, sizes)[0] ** 2 > 1 / 3:
            caveats.append(
                f"{name}: these inputs barely test it, since rounding or a kink can change it by much "
                "of its size. Check other inputs too."
            )
    return caveats


def of_weights(call: Call, compared: Collection[str] = ()) -> list[str]:
    """Return a warning if `call` leaves out a gradient, or one of the weights that would be `compared`."""
    caveats = []
    if call.fn.guessed:
        caveats.append(
            f"{first_few(call.fn.guessed)} may be paired with the wrong weight, since several hold the same values "
            "and the names differ. Give each weight random values."
        )
    if unchecked := [
        name for name in call.arguments.own_slots if name in compared and name not in call.fn.slots
    ]:
        caveats.append(
            f"The gradients or updates of {first_few(unchecked)} are not checked, since the function is no "
            "module that holds the same values as the reference does there."
        )
    elif extra := [name for name, slot in call.fn.unpaired.items() if slot.tensor.requires_grad]:
        caveats.append(
            f"The gradients of {first_few(extra)} are not checked, since the reference is no module that "
            "holds the same values."
        )
    elif count := call.count_unnamed_leaves():
        caveats.append(
            f"The gradients of {count:,} more of the function's tensors are not checked, since they are not in "
            "args. Pass them there, or pass their module as the function."
        )
    return caveats


def causes_in_weights(call: Call, wrong: Collection[str]) -> dict[str, str]:
    """Return a cause for each of the `wrong` results that the module's weights account for."""
    own = call.arguments.own_slots
    differing = [
        name
        for name, slot in call.fn.unpaired.items()
        if name in own and name not in call.fn.slots and slot.tensor.shape == own[name].tensor.shape
    ]
    if differing:
        cause = f"The two modules hold different values in {first_few(differing)}: copy them with load_state_dict."
        return dict.fromkeys(wrong, cause)
    return {
        f"grad {name}": "No gradient arrives: it is None, or the graph is cut. To check only the forward pass, "
        "call .requires_grad_(False) on both modules."
        for name in call.arguments.weights
        if f"grad {name}" in call.missing
    }


def is_another_draw(
    results: Tensors, wrong: Collection[str], reference: Reference, expected: dict[str, Expected]
) -> bool:
    """Return whether the `wrong` outputs are as far from a random reference as its own next draw is."""
    outputs = [name for name in wrong if not name.startswith("grad ")]
    return bool(outputs) and all(
        name in reference.randomness
        and 0.8
        < rms(finite(results[name].double() - expected[name].truth)) / reference.randomness[name]
        < 1.25
        for name in outputs
    )


def complex_mismatches(call: Call, reference: Reference) -> list[str]:
    """Return a failure for each output that is complex on one side only."""
    return [
        f"{name}: it is {'complex' if name in call.complex else 'real'}, and the reference's is not."
        for name in call.outputs
        if (name in call.complex) != (name in reference.complex)
    ]
