"""What `perfkit run` was asked to sweep."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from perfkit import shipped
from perfkit.cases import FLOAT_DTYPES, Case, read_cases
from perfkit.cases.case import encodable
from perfkit.cli import op_file
from perfkit.op import Op
from perfkit.stress.result import Stress
from perfkit.stress.search import Search
from perfkit.sweep import Sweep, plan


@dataclass(frozen=True)
class Request:
    op: Op
    # A worker runs the user's file itself, so nothing in it need be picklable.
    rebuild: Callable[[], Op] | None
    cases: Sequence[Case] | None
    dtypes: list[str]
    isolate: bool
    timeout_s: float | None
    check: bool
    explain: bool
    command: list[str]  # the arguments that ask for it again, from the same folder

    @classmethod
    def read(
        cls,
        name: str,
        op: Op | None,
        cases: Path | None,
        dtypes: list[str],
        isolate: bool,
        timeout_s: float | None,
        check: bool = True,
        explain: bool = False,
    ) -> "Request":
        """`op` is the one that `name` stands for, if that is already loaded."""
        listed = read_cases(cases) if cases else None
        if name in shipped.NAMES:
            op, rebuild, command = shipped.load(name), None, [name]
        else:
            path, variable = op_file.split(name)
            rebuild = functools.partial(op_file.from_file, path.resolve(), path.read_bytes(), variable)
            op, command = op or rebuild(), [f"{_shortest(path)}:{variable}" if variable else _shortest(path)]
        command += ["--cases", _shortest(cases)] if cases else []
        command += ["--dtype", *dtypes] if dtypes else []
        command += ["--timeout", f"{timeout_s:g}"] if timeout_s else []
        command += [] if isolate else ["--no-isolate"]
        command += [] if check else ["--no-check"]
        command += ["--explain"] if explain else []

        allowed = dict.fromkeys([*FLOAT_DTYPES, *(dtype for _, dtype in op.points(op.cases))])
        points = op.points(op.cases if listed is None else listed, dtypes)
        if not points:
            raise ValueError(
                f"{op.name} has no cases to run. Give the Op some, or a file of them with --cases."
            )
        for _, dtype in points:
            if dtype not in allowed:
                raise ValueError(f"{op.name} does not run in {dtype}. Choose from: {', '.join(allowed)}.")
        return cls(op, rebuild, listed, dtypes, isolate, timeout_s, check, explain, encodable(command))

    @property
    def has_files(self) -> bool:
        """Whether it names a file, which a report cannot work out from the rows."""
        return self.rebuild is not None or self.cases is not None

    def plan(self, replay: bool = True) -> Sweep:
        return plan(
            self.op,
            self.cases,
            dtypes=self.dtypes,
            isolate=self.isolate,
            timeout_s=self.timeout_s,
            rebuild=self.rebuild,
            replay=replay,
            check=self.check,
            explain=self.explain,
        )

    def stress(self, budget_s: float) -> Stress:
        search = Search(
            self.op,
            self.cases,
            self.dtypes,
            budget_s=budget_s,
            isolate=self.isolate,
            timeout_s=self.timeout_s,
            rebuild=self.rebuild,
        )
        return search.run(progress=True, caller={})


def _shortest(path: Path) -> str:
    """Return the path from the current folder if it is below that, since an export removes absolute paths."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f"./{text}" if text.startswith(("-", "~")) else text
