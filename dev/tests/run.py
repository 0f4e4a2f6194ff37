"""run.py SUITE [WORD...] runs the functions test_* of the files SUITE_*.py.

The words choose the tests whose names contain one of them.
"""

import importlib
import io
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from harness import Skip


def collect(prefix):
    for path in sorted(Path(__file__).parent.glob(f"{prefix}_*.py")):
        for name, function in vars(importlib.import_module(path.stem)).items():
            if name.startswith("test_"):
                for case in getattr(function, "cases", [()]):
                    args = case if isinstance(case, tuple) else (case,)
                    label = " | ".join(str(arg)[:110] for arg in args[:3] if type(arg) is not bytes)
                    area = path.stem.removeprefix(f"{prefix}_")
                    yield f"{area}.{name[5:]} {label}".strip(), function, args


def run_one(test):
    label, function, args = test
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpt_cp ") as folder:
        try:
            note = function(Path(folder), *args)
            outcome, detail = "passed", f": {note}" if note else ""
        except Skip as reason:
            outcome, detail = "skipped", f": {reason}"
        except Exception:
            outcome, detail = "failed", "\n" + traceback.format_exc()
    line = f"{outcome:8}{time.monotonic() - start:5.1f}s  {label}{detail}\n"
    print(line, end="", flush=True, file=sys.__stdout__)
    return outcome


def main():
    suite, wanted = sys.argv[1], sys.argv[2:] or [""]
    tests = [test for test in collect(suite) if any(word in test[0] for word in wanted)]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    with (
        ThreadPoolExecutor(1 if suite == "long" else min(cores + 1, 8)) as pool,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        counts = Counter(pool.map(run_one, tests))  # tools that are called here print, too
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 1 if counts["failed"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
