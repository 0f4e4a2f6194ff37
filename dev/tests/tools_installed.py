"""The installed tools work outside the checkout, and find the installed trainer."""

import os
import sys

import pytest
from harness import SMALL, run, slow_case
from test_setup import install


@pytest.mark.parametrize("source", ["tarball", slow_case("clone")])
def test_tools(tmp, source):
    prefix = install(tmp, source)
    share = prefix / "share/gpt_cp"
    options = {
        "cwd": tmp,
        "env": {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "PYTHONPATH": None},
    }

    def tool(script, *words):
        return run([sys.executable], share / script, *words, **options).succeeds()

    tool("data/prepare.py", share / "data/sample.txt", "--tokenizer bytes --out shards")
    training = "train_gpt_cp -i shards -t 32 -x 2 --cp 2 -o run", SMALL
    run(share / "scripts/mpirun.sh", 2, *training, **options).succeeds()
    assert "took" in tool("dev/sample.py", "run Once --ranks 2 -g 4").out
    tool("dev/convert.py", "export run exported")
    tool("dev/plot.py", "run --out plot.png")
    assert (tmp / "exported/model.safetensors").exists() and (tmp / "plot.png").exists()
    tool("dev/check.py", "write case -t 32", SMALL)
    tool("dev/check.py", "judge case case/reference.safetensors").passes()
