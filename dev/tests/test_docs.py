"""The README and docs/ say what is so: their links and names exist."""

import graphlib
import re
from pathlib import Path

import pytest
from harness import ROOT, build, build_cuda, run, train
from test_plan import plans

PAGES = ["README.md", "data/README.md", "dev/gpusim/README.md"]
PAGES += sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))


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
    patterns = ["*.c", "cp/*.c", "job/*.c", "run/*.c", f"{device}/*.c", f"{device}/*.cu"]
    sources = [path.relative_to(ROOT) for p in patterns for path in (ROOT / "llmc").glob(p)]

    def symbols(source, which):
        listing = run("nm --extern-only", which, folder / source.with_suffix(".o")).succeeds().out
        return {line.split()[-1] for line in listing.splitlines() if " W " not in line}

    defined_in = {name: source for source in sources for name in symbols(source, "--defined-only")}
    uses = {s: {defined_in[n] for n in symbols(s, "-u") if n in defined_in} for s in sources}
    assert Path("llmc/comm.c") in uses[Path("llmc/cp/ring.c")]
    graphlib.TopologicalSorter(uses).prepare()  # raises an error that lists a cycle
    for source in sources:
        if source.parent.name != "run":
            assert not [used for used in uses[source] if used.parent.name == "run"], source
            headers = (folder / source.with_suffix(".d")).read_text()
            assert "llmc/run/" not in headers, source


def test_the_reference_has_the_help():
    page = (ROOT / "docs/reference.md").read_text()
    assert f"```text\n{train('--help').succeeds().out}```" in page, "run `make flags`"


def test_the_guide_has_todays_plans():
    guide = (ROOT / "docs/guide.md").read_text()
    rows = re.findall(r"^\| `(-r \d|--offload \w+)` \| ([\d.]+) \| ([\d.]+) \|", guide, re.M)
    assert len(rows) == 5
    for flags, *sizes in rows:
        offload = "" if "offload" in flags else "--offload none"
        (plan,) = plans("-e qwen3-0.6b -t 128K --plan 1 --gpu rtx3060", flags, offload).values()
        assert [f"{size / 2**30:.3g}" for size in (plan.memory, plan.host)] == sizes

    listed = plans("-e llama3-8b -t 128K --plan 8 --gpu h200 --cp 8 -z 1 -r 0")
    ring, ulysses, contiguous = (
        listed[f"--cp 8 {how} -z 1 -r 0"]
        for how in ("--cp-layout zigzag", "--cp-scheme ulysses", "--cp-layout contiguous")
    )
    assert f"which is {ring.sent / 2**30:.0f} GiB" in guide and f"= {contiguous.balance}," in guide
    assert "which is 17.5 GiB" in guide and 17.5 < ulysses.sent / 2**30 < 17.7


@pytest.mark.parametrize(
    "old, new",
    [("step < ranks; step++", "step < ranks - 1; step++"), ("p->sum * shrink", "p->sum")],
)
def test_the_ring_lesson_can_fail(tmp, old, new):
    (tmp / "ring.c").write_text((ROOT / "dev/lessons/ring.c").read_text().replace(old, new))
    run("mpicc -O2 ring.c -o ring -lm", cwd=tmp).succeeds()
    assert "\nFAIL: " in run("scripts/mpirun.sh 3", tmp / "ring").out
