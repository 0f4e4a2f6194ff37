"""The README and docs/ say what is so: their commands run, and their links and names exist."""

import graphlib
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import ANY_MPIRUN, ROOT, build, build_cuda, launch, mutant, run, train

PAGES = ["README.md", "data/README.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]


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
    for kind, block in re.findall(r"```(diff|console)\n(.*?)```", page, re.DOTALL):
        if kind == "diff":
            apply_diff(clone, block)
            continue
        command, verdict = block.removeprefix("$ ").splitlines()
        result = run(["bash", "-c", f"{command} -t 100"], cwd=clone, env=settings)
        assert f"\n{verdict}: " in result.out, str(result)
        verdicts.append(verdict)
    assert verdicts == ["FAIL", "PASS", "PASS"]


def test_the_answers_to_the_exercises(tmp):
    def check(program, ranks, flags=""):
        return launch(program, f"-t 200 --cp {ranks}", flags, ranks=ranks)

    program = mutant(tmp / "1", "llmc/cp/ring.c", "step > 1", "step > 2")
    check(program, 2).passes()
    assert re.search(r"step 1 loss .* ok ", check(program, 3).mismatches().out)

    program = mutant(tmp / "2", "train_gpt_cp.cu", "token %", "i %")
    check(program, 1).passes()
    check(program, 2).mismatches()

    program = mutant(tmp / "3", "llmc/cp.h", "- step", "+ step")
    check(program, 2).passes()
    check(program, 3).mismatches()
    check(program, 3, "--cp-scheme megatron").passes()

    comm = tmp / "3/llmc/comm.c"
    source = comm.read_text().replace("false, recv, bytes}", "true, (void*)send, bytes}", 1)
    comm.write_text(source.replace("true, (void*)send, bytes}};", "false, recv, bytes}};"))
    built = program.relative_to(tmp / "3")
    run(f"make DEVICE=cpu PRECISION=fp32 BUILD={built.parent}", built, cwd=tmp / "3").succeeds()
    check(program, 3).passes()


def anchors(text):
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_names(page):
    text, folder = (ROOT / page).read_text(), (ROOT / page).parent
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = folder / target if target else ROOT / page
        assert path.exists() and (not anchor or anchor in anchors(path.read_text())), target
    for names, target in re.findall(
        r"((?:`\w+`\s+(?:and\s+)?)+)in\s+\[[^]]*\]\(([^)]*\.cu?)\)", text
    ):
        for name in re.findall(r"`(\w+)`", names):
            assert re.search(rf"^\w.*\s+\**{name}\(", (folder / target).read_text(), re.M), name
    for path in re.findall(r"`((?:llmc|dev|scripts|docs)/[\w./]+)", text):
        assert (ROOT / path).exists(), path
    makefile = (ROOT / "Makefile").read_text()
    for target in re.findall(r"(?:`|^)make ([a-z][a-z0-9-]+)\b", text, re.MULTILINE):
        assert re.search(rf"^(\S+ )*{target}( \S+)*:", makefile, re.MULTILINE), target
    assert page == "README.md" or f"({page})" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_dependency_cycles(device):
    """A file depends on another if it uses a symbol that the other defines."""
    folder = build("bf16") if device == "cpu" else build_cuda("bf16")
    patterns = ["*.c", "cp/*.c", f"{device}/*.c", f"{device}/*.cu"]
    sources = [path.relative_to(ROOT) for p in patterns for path in (ROOT / "llmc").glob(p)]

    def symbols(source, which):
        listing = run("nm --extern-only", which, folder / source.with_suffix(".o")).succeeds().out
        return {line.split()[-1] for line in listing.splitlines() if " W " not in line}

    defined_in = {name: source for source in sources for name in symbols(source, "--defined-only")}
    uses = {s: {defined_in[n] for n in symbols(s, "-u") if n in defined_in} for s in sources}
    assert Path("llmc/comm.c") in uses[Path("llmc/cp/ring.c")]
    graphlib.TopologicalSorter(uses).prepare()  # raises an error that lists a cycle


def test_the_reference_has_the_help():
    page = (ROOT / "docs/reference.md").read_text()
    assert f"```text\n{train('--help').succeeds().out}```" in page, "run `make flags`"


@pytest.mark.parametrize(
    "old, new",
    [("step < ranks; step++", "step < ranks - 1; step++"), ("p->sum * shrink", "p->sum")],
)
def test_the_ring_lesson_can_fail(tmp, old, new):
    (tmp / "ring.c").write_text((ROOT / "dev/lessons/ring.c").read_text().replace(old, new))
    run("mpicc -O2 ring.c -o ring -lm", cwd=tmp).succeeds()
    assert "\nFAIL: " in run("scripts/mpirun.sh 3", tmp / "ring").out
