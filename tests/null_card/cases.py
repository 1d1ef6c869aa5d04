"""Commands to run on a null card, and running many of them in few processes."""

import json
import shlex
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.launching import Job, torchrun
from tests.support import ROOT

OLDEST_PYTHON = ROOT / ".venv-lowest/bin/python"  # made by .ci/dependencies lowest
_PROCESSES = 2
_SECONDS = 1800


@dataclass(frozen=True)
class Case:
    """`line` may name the inputs of `conftest.py` in braces."""

    card: str
    line: str
    ranks: int = 1
    to_the_end: bool = False
    variables: tuple[tuple[str, str], ...] = ()
    oldest_torch: bool = False
    after: str = ""  # a fit that runs to its end first, with no cleaning up in between

    def __str__(self):
        machine = f"{self.ranks}x{self.card}{', oldest torch' if self.oldest_torch else ''}"
        return f"{machine} {self.line}{', after another fit' if self.after else ''}"


def _environment(python, case):
    """Each interpreter builds the null card for its own torch."""
    code = "from tests.null_card.build import *; import json; "
    code += f"print(json.dumps(environment({case.card!r}, {case.ranks})))"
    return json.loads(Job(python, "-c", code).finish()[0])


def run_all(cases, inputs, folder):
    """Each case's result from `measure.py`, or the error that ended its process before it."""
    files = {case: folder / f"{number}.json" for number, case in enumerate(cases)}
    groups = defaultdict(list)
    for case in cases:
        groups[case.card, case.ranks, case.variables, case.oldest_torch].append(case)

    def words(line):
        return [word.format(**inputs) for word in shlex.split(line)]

    def run(group):
        jobs = [
            {
                "words": words(case.line),
                "after": words(case.after),
                "to_the_end": case.to_the_end,
                "result": str(files[case]),
            }
            for case in group
        ]
        first, module = group[0], "tests.null_card.measure"
        (jobs_file := files[first].with_suffix(".jobs")).write_text(json.dumps(jobs))
        python = OLDEST_PYTHON if first.oldest_torch else sys.executable
        env = _environment(python, first)
        env |= {name: value.format(**inputs) for name, value in first.variables}
        if first.ranks > 1:
            job = torchrun(first.ranks, module, jobs_file, python=python, env=env)
        else:
            job = Job(python, "-m", module, jobs_file, env=env)
        try:
            job.finish(_SECONDS)
        except AssertionError as error:
            for case in (case for case in group if not files[case].exists()):
                files[case].write_text(json.dumps({"crashed": str(error)}))

    with ThreadPoolExecutor(_PROCESSES) as pool:
        list(pool.map(run, sorted(groups.values(), key=len, reverse=True)))
    return {case: json.loads(file.read_text()) for case, file in files.items()}
