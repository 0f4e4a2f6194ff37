"""The commands of the docs that are slow or need something, each page's from a fresh clone."""

import shutil

import pytest
from harness import ROOT, missing_for_cuda
from test_docs import PAGES, commands, fresh_clone, run_blocks, shell_blocks

CAN_RUN = {
    "slow": lambda: True,
    "needs a download": lambda: True,
    "needs bible-kjv": lambda: shutil.which("bible"),
    "needs the CUDA Toolkit": lambda: not missing_for_cuda(),
    "needs GPUs": lambda: False,  # eight of them, and the reader's own data
    "needs the internet": lambda: False,  # for data sets of many gigabytes
}
GROUPS = sorted({(page, comment) for page in PAGES for comment, _ in shell_blocks(page) if comment})


@pytest.mark.parametrize("page, comment", GROUPS)
def test_commands(tmp, note, page, comment):
    if not CAN_RUN[comment]():
        pytest.skip(f"it {comment}")
    clone = fresh_clone(tmp)
    (clone / ".venv").symlink_to(ROOT / ".venv")
    run_blocks(clone, ["make -j2"])
    note(run_blocks(clone, commands(page, comment), timeout=3600, threads=None))
