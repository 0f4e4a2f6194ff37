"""The docs' commands, examples and exercises work, each in a copy of the project."""

import re
import shutil
import sys

import pytest
from harness import ANY_MPIRUN, ROOT, launch, mutant, run
from test_docs import PAGES


def commands(page, comment):
    """The page's shell blocks that follow this comment, or with "" those that have none."""
    return [block for its_comment, block in shell_blocks(page) if its_comment == comment]


def shell_blocks(page):
    return re.findall(r"(?:<!-- (.*) -->\n)?```sh\n((?s:.*?))```", (ROOT / page).read_text())


def fresh_clone(tmp):
    ignored = shutil.ignore_patterns("build", "runs", ".venv", ".git", "*_gpt_cp", "__pycache__")
    return shutil.copytree(ROOT, tmp / "gpt_cp", ignore=ignored)


def run_blocks(clone, blocks, timeout=600, threads="1", **settings):
    env = ANY_MPIRUN | {"DEVICE": "cpu", "OMP_NUM_THREADS": threads} | settings
    for block in blocks:
        script = ["bash", "-e", "-c", f"PATH=$PWD/.venv/bin:$PATH\n{block}"]
        result = run(script, cwd=clone, env=env, timeout=timeout)
        assert "error:" not in result.succeeds().err, str(result)  # also from inside a pipe
    return f"{len(blocks)} blocks"


@pytest.mark.skipif(sys.version_info < (3, 10), reason="the lessons need Python 3.10")
def test_commands(tmp, note):
    clone = fresh_clone(tmp)
    run("scripts/setup.sh python scripts/venv.sh matplotlib").succeeds()
    (clone / ".venv").symlink_to(ROOT / ".venv")
    blocks = [block for page in PAGES for block in commands(page, "")]
    note(run_blocks(clone, blocks, CFLAGS="-O2", ARGS="0.1"))  # `make lessons` stops at 0.1 s


def apply_diff(clone, diff):
    for path, lines in re.findall(r"--- (\S+)\n((?:(?!---).*\n)+)", diff):
        old, new = (
            "".join(line[1:] for line in lines.splitlines(True) if line[0] != sign) for sign in "+-"
        )
        source = (clone / path).read_text()
        assert source.count(old) == 1, f"{path} no longer has exactly one {old!r}"
        (clone / path).write_text(source.replace(old, new))


def test_the_example_changes(tmp):
    """A console block is a command, and then the verdict that it must print."""
    clone, page = fresh_clone(tmp), (ROOT / "docs/contributing.md").read_text()
    settings = {"DEVICE": "cpu", "PRECISION": "fp32", "CFLAGS": "-O0", "MAKEFLAGS": "-j2"}
    verdicts = []
    for kind, block in re.findall(r"```(c|diff|console)\n(.*?)```", page, re.DOTALL):
        if kind == "diff":
            apply_diff(clone, block)
            continue
        if kind == "c":
            (clone / "llmc/cp/direct.c").write_text(block)
            continue
        command, verdict = block.removeprefix("$ ").splitlines()
        result = run(["bash", "-c", f"{command} -t 100"], cwd=clone, env=settings)
        assert f"\n{verdict}: " in f"{result.out}\n{result.err}", str(result)
        verdicts.append(verdict)
    assert verdicts == ["FAIL", "PASS", "PASS", "PASS"]

    assert "direct" in result.out.partition("\nPASS")[0]
    plan = run("./train_gpt_cp --plan 4 -t 4K --all-layouts", cwd=clone).succeeds()
    assert "--cp 4 --cp-scheme direct --cp-layout striped" in plan.out
    direct = clone / "llmc/cp/direct.c"
    direct.write_text(direct.read_text().replace("cp->ring->size - places);", "places);"))
    run(["bash", "-c", f"{command} -t 100"], cwd=clone, env=settings).mismatches()


def test_the_answers_to_the_exercises(tmp):
    def check(program, ranks, flags=""):
        return launch(program, f"-t 200 --cp {ranks}", flags, ranks=ranks)

    program = mutant(tmp / "1", "llmc/cp/ring.c", "step > 1", "step > 2")
    check(program, 2).passes()
    assert re.search(r"step 1 loss .* ok ", check(program, 3).mismatches().out)

    program = mutant(tmp / "2", "train_gpt_cp.cu", "token %", "i %")
    check(program, 1).passes()
    check(program, 2).mismatches()

    program = mutant(tmp / "3", "llmc/cp.h", "- mask", "+ mask")
    check(program, 2).passes()
    check(program, 3).mismatches()
    check(program, 3, "--cp-scheme megatron").passes()

    comm = tmp / "3/llmc/comm.c"
    source = comm.read_text().replace("{left, false, recv", "{right, false, recv")
    comm.write_text(source.replace("{right, true, (void*)send", "{left, true, (void*)send"))
    built = program.relative_to(tmp / "3")
    run(f"make DEVICE=cpu PRECISION=fp32 BUILD={built.parent}", built, cwd=tmp / "3").succeeds()
    check(program, 3).passes()
