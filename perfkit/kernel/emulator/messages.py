"""Turn the long reports of the compiler and the sanitizers into messages that open with the user's line."""

import re
import signal
from collections.abc import Mapping

from perfkit.kernel.emulator.tokens import is_own
from perfkit.kernel.errors import EmulatorCompileError, KernelError, NotEmulatedError

# The debugging information puts this before a source's name that is not a path. watch.cpp knows it too.
NO_FOLDER = "/perfkit-source"
FRAME_FORMAT = "frame %s:%l"
_DIAGNOSTIC = re.compile(r"^(\S.*?):(\d+):(?:\d+:)? +(.*)", re.MULTILINE)


def refusal(instance: str, refused: str) -> NotEmulatedError:
    """Return the error for something that the emulator cannot run, which is given as `file:line: thing`."""
    place, _, thing = refused.rpartition(": ")
    return NotEmulatedError(f"{place}: error: the emulator cannot run {thing}, so {instance} needs a GPU.")


def compile_error(instance: str, log: str, refusals: Mapping[str, str]) -> EmulatorCompileError:
    """Return the error for a failed build. `refusals` is from `Unsupported`."""
    found = _DIAGNOSTIC.findall(log)
    errors = [n for n, (_, _, text) in enumerate(found) if re.match("(fatal )?error", text)]
    if not errors:
        return EmulatorCompileError(f"{instance} does not compile in the emulator: {log.strip()[:4000]}")
    file, line, text = found[errors[0]]
    if not _is_users(file):  # the error is in a template, so blame the nearest line that uses it
        uses = [use for use in found[: errors[0]] + found[errors[0] :] if _is_users(use[0])]
        file, line, _ = uses[0] if uses else found[errors[0]]
    missed = re.search(r"['‘](\w+)['’]", text)  # noqa: RUF001
    if refused := refusals.get(f"{file}:{line}") or (missed and refusals.get(missed[1])):
        return refusal(instance, refused)
    advice = " Name its folder in options, as -Ifolder." if "No such file" in text else ""
    rest = "\n".join("{}:{}: {}".format(*diagnostic) for diagnostic in found[errors[0] + 1 :])
    return EmulatorCompileError(
        f"{file}:{line}: {text}\n{instance} does not compile in the emulator.{advice}\n{rest[:3000]}".strip()
    )


def launch_error(instance: str, log: str, status: int) -> KernelError:
    """Return the error for a launch that ended early: the fault, its line and its thread."""
    if refused := re.search(r"^perfkit refuses: (.*)", log, re.MULTILINE):
        return refusal(instance, refused[1])
    phrases = re.findall(r"^perfkit: (.*)", log, re.MULTILINE)
    frames = [
        f"{file.removeprefix(f'{NO_FOLDER}/')}:{line}"
        for file, line in re.findall(r"^frame (/.*):([1-9]\d*)$", log, re.MULTILINE)
        if _is_users(file)
    ]
    if access := re.search(r"^(READ|WRITE) of size (\d+)", log, re.MULTILINE):
        phrases.insert(0, f"a {access[1].lower()} of {access[2]} bytes is out of range")
    elif undefined := re.search(r"^(.*): runtime error: (.*)", log, re.MULTILINE):
        phrases.insert(0, undefined[2] if frames else f"{undefined[2]} at {undefined[1]}")
    elif "AddressSanitizer: SEGV" in log or status == -signal.SIGSEGV:
        phrases.insert(0, "an access is far out of range")
    if frames and phrases:
        phrases[0] += f" at {frames[0]}"
    why = ", ".join(phrases) or log.strip()[-2000:] or f"it ended with status {status}"
    return KernelError(f"{instance} failed in the emulator: {why}")


def _is_users(file: str) -> bool:
    return not (is_own(file) or re.search(r"/include/c\+\+/|^/usr/(include|lib)/|<stdin>|sanitizer", file))
