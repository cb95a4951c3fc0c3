"""Check a learner's kernel: first in the emulator, which explains faults best, and then on the GPU in a worker process.

It never runs in the notebook's own process, which therefore survives any crash or endless loop.
"""

import contextlib
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from perfkit.cases import Case
from perfkit.checking import Judge
from perfkit.checking.settings import seeded
from perfkit.device.usable import has_gpu
from perfkit.kernel import CompileError, Kernel, KernelError, counting, emulate
from perfkit.kernel.emulator import watch
from perfkit.kernel.emulator.activity import Activity
from perfkit.kernel.errors import EmulatorCompileError, NoCompilerError
from perfkit.kernel.signature import find
from perfkit.learn.exercises import compiling, faults, races
from perfkit.learn.exercises.exercise import YOURS, Exercise
from perfkit.learn.exercises.faults import Fault
from perfkit.learn.exercises.feedback import Feedback
from perfkit.learn.exercises.launch import Launch
from perfkit.learn.exercises.mistakes import common_mistakes, lost_fractions
from perfkit.learn.exercises.sharing import sharing_mistakes
from perfkit.learn.exercises.syntax import syntax_mistakes
from perfkit.learn.exercises.text import Code, Mistake
from perfkit.learn.exercises.values import wrong_values
from perfkit.plumbing.torch_internals import pytree
from perfkit.sweep import plan, sweep
from perfkit.sweep.request import finish

_EMULATOR_S, _GPU_S = 20.0, 5.0  # for one launch
_SMS, _OTHER_SMS = 4, 3  # of two emulated GPUs, so that an answer cannot count on the size of one grid
_CPU = torch.device("cpu")


def mark(exercise: Exercise, source: str) -> Feedback:
    """Return the feedback on `source`, with times if it is correct and they can be measured or were recorded."""
    if not isinstance(source, str):
        raise TypeError(f"An answer is CUDA C in a string, not a {type(source).__name__}.")
    printed, on_gpu, no_nvrtc = io.StringIO(), has_gpu(), _why_no_nvrtc(exercise)
    try:
        with contextlib.redirect_stdout(printed):
            feedback = replace(_emulated(exercise, source, not no_nvrtc), printed=printed.getvalue())
    except (NoCompilerError, EmulatorCompileError) as error:
        cause = str(error) if isinstance(error, NoCompilerError) else _unknown_to_the_emulator(error, source)
        if not on_gpu or no_nvrtc:
            causes = [cause, no_nvrtc] if on_gpu else [cause]
            return Feedback(exercise, source, "unchecked", "Your kernel could not be tried here.", causes)
        note = f"Without the emulator, accesses out of range, races and the exercise's goal go unchecked. {cause}"
        unemulated = Feedback(exercise, source, "right", "Right on the GPU.", [note])
        return _on_gpu(unemulated, [*exercise.cases, exercise.timed])
    if feedback.status == "wrong":
        return feedback
    if on_gpu and no_nvrtc:
        note = f"It could not be tried or timed on the GPU, which is no fault of your kernel. {no_nvrtc}"
        return replace(feedback, details=[*feedback.details, note])
    if on_gpu:
        return _on_gpu(feedback, [exercise.timed])
    recorded = plan(exercise.op())
    return feedback if recorded.emulated else replace(feedback, times=finish(recorded, progress=False))


def _why_no_nvrtc(exercise: Exercise) -> str:
    """Return why not even the starting point compiles for a GPU, as with a missing or broken CuPy, or else ""."""
    try:
        Kernel(exercise.start, exercise.kernel_name).compile()
    except KernelError as error:
        return str(error)
    return ""


def _emulated(exercise: Exercise, source: str, nvrtc: bool) -> Feedback:
    """Check the answer on the small cases. With `nvrtc`, that compiler decides what is valid CUDA C."""
    code, names = Code(source), re.findall(r"(\w+)[,)]", exercise.declaration)
    launches: list[Launch] = []

    def wrong(fault: Fault, *more: object, **others: Any) -> Feedback:
        details = [*fault.details, *map(str, more)]
        return Feedback(exercise, source, "wrong", fault.headline, details, fault.lines, **others)

    def unshared(launched: Launch) -> list[Mistake]:
        return [*sharing_mistakes(code, launched, exercise.fills_the_gpu)]

    def explained(fault: Fault, *others: Mistake) -> Fault:
        return fault.explained_by(sorted([*(common_mistakes(code) or unshared(launches[-1])), *others]))

    def launch(*args: Any, grid: Any, block: int, **more: Any) -> None:
        named = dict(zip(names, args, strict=True))
        zeroed = [name for name, arg in named.items() if isinstance(arg, torch.Tensor) and not arg.any()]
        launches.append(Launch(named, pytree.tree_leaves(grid), block, zeroed))
        try:
            # A missing parameter would otherwise show as an undefined name in the body.
            if (count := len(find([source], exercise.kernel_name, "Your answer").parameters)) != len(args):
                raise TypeError(f"It has {count} parameters, and is launched with {len(args)} arguments.")
            Kernel(f"{source}\n", exercise.kernel_name)(*args, grid=grid, block=block, **more)
        except (TypeError, ValueError) as error:
            raise _DeclarationError(error) from None

    def attempt(args: Sequence[Any], multiprocessors: int, *notes: str) -> Feedback | Activity:
        """Launch once, and return the feedback if that goes wrong."""
        with watch(nvrtc=nvrtc, timeout_s=_EMULATOR_S, multiprocessors=multiprocessors) as activities:
            try:
                outputs = exercise.launch(launch, *args)
            except _DeclarationError as error:
                keep = f"Keep it as `{exercise.declaration} {{ ... }}`."
                fault = Fault("The kernel's declaration has changed.", [keep, str(error)])
                return wrong(fault.explained_by(syntax_mistakes(code)[: compiling.MOST_MISTAKES]))
            except CompileError as error:
                if nvrtc and isinstance(error, EmulatorCompileError):
                    raise
                return wrong(compiling.from_compiler_log(str(error), code))
            except NoCompilerError:
                raise
            except KernelError as error:
                event = activities[0].fault if activities else None
                if event:
                    describe = races.from_race if event.kind == "race" else faults.from_event
                    fault = describe(event, launches[-1], activities[0], code)
                else:
                    fault = faults.from_message(str(error), code)
                return wrong(explained(fault), launches[-1], *notes)
        expected = Judge(exercise.reference, args).expected
        results = dict(zip(expected, pytree.tree_leaves(outputs), strict=True))
        if found := wrong_values(results, expected, launches[-1], activities[0], code):
            return wrong(explained(found[0], *lost_fractions(code)), launches[-1], *notes, picture=found[1])
        return activities[0]

    op = exercise.op()
    for case in exercise.cases:
        with seeded(_CPU, 0):
            args = op.make(case, exercise.dtype, _CPU)
        if isinstance(outcome := attempt(args, _SMS), Feedback):
            return outcome
        judged, activity = launches[-1], outcome
        if case is exercise.cases[0] and (repeats := faults.repeated_writes(judged, activity)):
            return wrong(explained(repeats), judged)
    note = f"It was right with {judged.blocks} blocks, but their number depends on the GPU. Take it from `gridDim.x`."
    with contextlib.redirect_stdout(io.StringIO()):
        if exercise.fills_the_gpu and isinstance(elsewhere := attempt(args, _OTHER_SMS, note), Feedback):
            return elsewhere

    findings = [goal(judged, activity) for goal in exercise.goals]
    if exercise.counted_goals:
        with emulate(timeout_s=_EMULATOR_S), counting() as counted, contextlib.redirect_stdout(io.StringIO()):
            exercise.launch(launch, *args)
        findings += [goal(counted[-1]) for goal in exercise.counted_goals]
    if missed := next((finding for finding in findings if not finding.met), None):
        slow = Fault(
            "Right, but not yet fast.", [f"{missed.counts} {missed.advice}", str(judged)], [missed.line]
        )
        slow = slow.explained_by(unshared(judged))
        return Feedback(exercise, source, "slow", slow.headline, slow.details, slow.lines, missed.picture)
    headline = "Solved: right on every case, with no race and no access out of range."
    counts = [finding.counts for finding in findings if finding.counts]
    return Feedback(exercise, source, "solved", headline, counts)


def _on_gpu(feedback: Feedback, cases: list[Case]) -> Feedback:
    """Check the answer on `cases` in a worker process, and time it on the last. A lack of memory is not its fault."""
    op = feedback.exercise.op(feedback.source)
    for case in cases:
        only = None if case is cases[-1] else [YOURS]
        times = sweep(op, [case], variants=only, isolate=True, timeout_s=_GPU_S, progress=False)
        row = next(row for row in times.rows if row.variant == YOURS)
        tried = ", ".join(f"{key} = {value}" for key, value in case.items())
        if row.status != "wrong" and row.cause in ("out of memory", "too large"):
            return _without_room(feedback, tried, is_first=case is cases[0])
        if row.status != "ok":
            headline = f"It {'is wrong' if row.status == 'wrong' else 'failed'} on the GPU, with {tried}."
            kept = feedback.details if feedback.status == "right" else ["It was right on the small cases."]
            return replace(
                feedback, status="wrong", headline=headline, details=[row.message, *kept], picture=None
            )
    return replace(feedback, times=times)


def _without_room(feedback: Feedback, tried: str, is_first: bool) -> Feedback:
    """Keep the verdict of the small cases, if they ran in the emulator or on the GPU, and say what was left out."""
    note = (
        f"There was not enough GPU memory, so your kernel was not tested or timed with {tried}. That is no fault "
        "of the kernel. End other programs and notebooks that use the GPU, and run it again."
    )
    if feedback.status == "right" and is_first:
        return Feedback(
            feedback.exercise, feedback.source, "unchecked", "Your kernel could not be tried here.", [note]
        )
    return replace(feedback, details=[*feedback.details, note])


def _unknown_to_the_emulator(error: Exception, source: str) -> str:
    line, text = compiling.compile_errors(str(error), Code(source))[0]
    first = f"Line {line}: " if line else ""
    first += compiling.summary(text)
    what = "A function calls itself." if "always_inline" in first else first
    return f"It is valid CUDA C, but uses something that the emulator does not support. {what}"


class _DeclarationError(Exception):
    """The learner's kernel is not the one that the exercise launches."""
