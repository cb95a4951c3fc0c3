"""Translate a case that gives each tensor's shape, as Paddle's files and captured calls do, for `make_inputs`."""

from typing import Any

from perfkit.cases import Case, renamed

_DEFAULTS = {"kernel": 3, "stride": 1, "padding": 1, "dilation": 1, "groups": 1, "mask": True, "bias": False}


def translate(case: dict[str, Any]) -> Case:
    if "weight" not in case:
        return case
    rest = renamed(case, input="x")
    x, offset, weight = (_shape(name, rest.pop(name)) for name in ("x", "offset", "weight"))
    found = {
        "kernel": _scalar_if_equal(weight[2:]),
        "stride": _scalar_if_equal(rest.pop("stride", 1)),
        "padding": _scalar_if_equal(rest.pop("padding", 0)),
        "dilation": _scalar_if_equal(rest.pop("dilation", 1)),
        "groups": x[1] // max(1, weight[1]),
        "mask": rest.pop("mask", None) is not None,
        "bias": rest.pop("bias", None) is not None,
    }
    points = max(1, weight[2] * weight[3])
    groups, offset_groups = rest.pop("groups", None), rest.pop("deformable_groups", None)
    if x[1] != (groups or found["groups"]) * weight[1]:
        raise ValueError(
            f"weight is {weight}, which does not fit x's {x[1]} channels in {groups or 'any'} groups."
        )
    if offset[1] != 2 * points * (offset_groups or offset[1] // (2 * points)):
        raise ValueError(f"offset is {offset}, and needs {2 * points} channels for each deformable group.")
    # Spelt as the Op's own cases are, so that the two can be compared. Neither source says how large offsets are.
    own = {"x": x, "out_channels": weight[0], "offset_groups": offset[1] // (2 * points), "offset_px": 1.0}
    return own | {key: value for key, value in found.items() if value != _DEFAULTS[key]} | rest


def _shape(name: str, value: Any) -> list[int]:
    if not isinstance(value, list | tuple) or len(value) != 4:
        raise ValueError(f"{name} must be a shape of four sizes, and not {value}.")
    return list(value)


def _scalar_if_equal(pair: Any) -> Any:
    return pair[0] if isinstance(pair, list | tuple) and len(set(pair)) == 1 else pair
