"""Stage 1 of `make gpu`: the tests marked `cuda`, each file in a process of its own.

Other arguments go to pytest, to choose among those tests.
"""

import os
import sys
from typing import Any

from perf import runner
from perf.journal import FAILED
from perf.pytest_journal import COLLECTION
from perf.runner import Batch
from perf.stage import Stage, conclude, parser_for, patience

# The kernels, the main job, the runtime and fp8 come first, in this order.
FIRST = ("tests/kernels/", "tests/cli/", "tests/runtime/", "tests/hooks/", "tests/fp8/")

_PYTEST = ["-m", "pytest", "-m", "cuda", "-p", "perf.pytest_journal", "--tb=short"]
# Longer than tests/pool.py waits for a rank, since that names the ranks that hang.
_PATIENCE = patience(180)


def collect(stage: Stage, arguments: list[str]) -> list[str]:
    """The tests' names. A file that cannot be imported is a failure, and hides no other."""
    # On a real GPU the simulator's own tests are skipped, and in a rehearsal one would recurse.
    ignored = ["tests/simulated"]
    while True:
        rows: list[dict[str, Any]] = []
        command = [
            *_PYTEST,
            "--collect-only",
            *(f"--ignore={path}" for path in ignored),
            *arguments,
        ]
        runner.run([Batch([COLLECTION], command, _PATIENCE)], rows.append, stage.deadline)
        broken = [row for row in rows if row["outcome"] == FAILED and row["job"] != COLLECTION]
        for row in broken:
            stage.add(row)
        collection = next((row for row in reversed(rows) if row["job"] == COLLECTION), None)
        if collection is None:
            stage.plan([COLLECTION])
            return []
        if "tests" in collection:
            return collection["tests"]
        if {row["job"] for row in broken} <= set(ignored):
            stage.add(collection)
            return []
        ignored += [row["job"] for row in broken]  # The import of one of these ended the process.


def batches(tests: list[str]) -> list[Batch]:
    files: dict[str, list[str]] = {}
    for test in tests:
        files.setdefault(test.partition("::")[0], []).append(test)

    def turn(file: str) -> int:
        return next((i for i, start in enumerate(FIRST) if file.startswith(start)), len(FIRST))

    return [Batch(files[file], [*_PYTEST, file], _PATIENCE) for file in sorted(files, key=turn)]


def main() -> None:
    parser = parser_for(__doc__)
    # Most of a test's time is the host's: imports, and Triton's compiler. Some start four ranks.
    lanes = min(4, max(1, len(os.sched_getaffinity(0)) // 4))
    parser.add_argument("--lanes", type=int, default=lanes, help="files that run at the same time")
    options, arguments = parser.parse_known_args()
    stage = Stage("tests", options)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Whatever else is installed stays out.
    stage.forget(lambda job: "::" not in job)  # A resumed run finds out anew what can be imported.
    stage.run(batches(collect(stage, arguments)), max(1, options.lanes))
    succeeded = conclude(stage) and stage.passed() and not stage.left_out()
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
