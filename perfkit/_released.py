"""Keep the import paths of released versions working, after their modules have moved. Nothing in perfkit uses them."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "checking.differences": "checking.finite_differences",
    "checking.oracle": "checking.reference",
    "device.files": "plumbing.files",
    "display": "plumbing.display",
    "learn.catalogue": "learn.exercises.catalogue",
    "learn.faults": "learn.exercises.faults",
    "learn.feedback": "learn.exercises.feedback",
    "learn.goals": "learn.exercises.goals",
    "learn.launch": "learn.exercises.launch",
    "learn.lessons": "learn.start.lessons",
    "learn.magic": "learn.exercises.magic",
    "learn.marking": "learn.exercises.marking",
    "learn.problems": "learn.exercises.problems",
    "learn.slips": "learn.exercises.mistakes",
    "learn.task": "learn.exercises.exercise",
    "learn.traps": "learn.start.traps",
    "learn.values": "learn.exercises.values",
    "models.backends_story": "learn.stories.backends",
    "models.divergence.anchors": "models.divergence.cut_points",
    "models.divergence.lanes": "models.divergence.stepping",
    "models.upgrade_story": "learn.stories.upgrade",
    "ops._broadcast_lessons": "learn.stories.broadcast",
    "ops._lessons": "learn.versions.lessons",
    "ops._peers": "ops._broadcast.peers",
    "ops._rungs": "learn.versions.assemble",
    "ops.deform_conv.ladder": "ops.deform_conv.versions",
    "ops.deform_conv.story": "learn.stories.deform_conv",
    "ops.expand_as.ladder": "ops.expand_as.versions",
    "ops.expand_as.steps": "ops._broadcast.steps",
    "ops.expand_as.story": "learn.stories.expand_as",
    "ops.lerp.ladder": "ops.lerp.versions",
    "ops.lerp.story": "learn.stories.lerp",
    "report.changes": "compare.display",
    "report.ladder": "learn.versions.view",
    "report.launches": "learn.versions.launches",
    "report.lessons": "learn.figures",
    "report.listing": "learn.versions.listing",
    "report.tables": "plumbing.tables",
    "report.versions": "report.snapshots",
    "source_text": "fingerprint.released",
    "sweep.edits": "sweep.workers.edited_modules",
    "sweep.examiner": "sweep.runner",
    "sweep.parcel": "sweep.workers.pickling",
    "sweep.resident": "sweep.workers.child",
    "sweep.spread": "sweep.workers.executor",
    "sweep.worker": "sweep.workers.process",
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Importing a module by its old path gives the very module that is at the new one."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        for old, new in _MOVED.items():
            if f"{name}.".startswith(f"perfkit.{old}."):
                return importlib.machinery.ModuleSpec(name, self, loader_state=name.replace(old, new, 1))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        old, new = module.__name__, module.__spec__.loader_state
        importlib.import_module(new)
        # Its submodules too, or importing one would bind it to the package again, over a function of its name.
        for name in [name for name in sys.modules if f"{name}.".startswith(f"{new}.")]:
            sys.modules[name.replace(new, old, 1)] = sys.modules[name]
