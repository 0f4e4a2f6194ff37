"""Installing the project, and the packages that it needs."""

import os
import shutil

import pytest
from harness import ROOT, SMALL, checkpoint, run, sample_text


def install(tmp, source):
    """Returns the prefix. The sources are gone afterwards."""
    copy, prefix = tmp / "a copy", tmp / "a prefix"
    if source == "tarball":
        run("make dist", [f"DIST=gpt_cp-{os.getpid()}"]).succeeds()
        tarball = shutil.move(ROOT / f"gpt_cp-{os.getpid()}.tar.gz", tmp)
        run("tar -xf", [tarball], cwd=tmp).succeeds()
        (tmp / f"gpt_cp-{os.getpid()}").rename(copy)
    elif (ROOT / ".git").exists():
        run("git clone -q", [ROOT.as_uri()], copy).succeeds()
    else:
        pytest.skip("this is no git checkout")
    run("make -j2 DEVICE=cpu CFLAGS=-O0 install", [f"PREFIX={prefix}"], cwd=copy).succeeds()
    shutil.rmtree(copy)
    return prefix


@pytest.mark.parametrize("source", ["tarball", "clone"])
def test_install(tmp, source):
    prefix = install(tmp, source)
    mpirun = prefix / "share/gpt_cp/scripts/mpirun.sh", 2
    flags = "-i", sample_text(tmp), SMALL, "-t 32 -x 1 --cp 2"
    run(*mpirun, prefix / "bin/train_gpt_cp", *flags, "-o run", cwd=tmp).succeeds()
    run(*mpirun, prefix / "bin/test_gpt_cp", *flags, cwd=tmp).passes()
    assert (
        checkpoint(tmp / "run", 1).exists() and (prefix / "share/gpt_cp/data/prepare.py").exists()
    )


@pytest.mark.parametrize("header, name", [("jansson.h", "Jansson"), ("zlib.h", "zlib")])
def test_make_names_a_missing_library(tmp, header, name):
    (tmp / header).write_text("#error it is not installed\n")
    result = run("make DEVICE=cpu toolchain", env={"CPATH": str(tmp)})
    assert result.status != 0 and f"{name} is missing" in result.err, result
    assert "scripts/setup.sh" in result.err


def test_homebrew(tmp):
    """Against a mock of a Mac: its mpicc has OpenMP only with the gcc that `brew` installs."""
    mocks = {
        "uname": "echo Darwin",
        "mpicc": 'case "$OMPI_CC $*" in *gcc-15*) ;; *-fopenmp*) exit 1 ;; esac; cat >/dev/null',
        "apt-get": "exit 1",
        "sudo": "exit 1",
        "brew": """here=$(dirname "$0")
            case $1 in
            --prefix) echo "$here/opt/$2" ;;
            install) mkdir -p "$here/opt/gcc/bin" && cp "$0" "$here/opt/gcc/bin/gcc-15" ;;
            *) exit 1 ;;
            esac""",
    }
    for name, body in mocks.items():
        (tmp / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp / name).chmod(0o755)
    env = {"PATH": f"{tmp}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp)}
    env |= {"OMPI_CC": None, "MPICC": None, "INSTALLER": None}
    first, second = (run("scripts/setup.sh run printenv OMPI_CC", env=env) for _ in range(2))
    assert "installing with brew: gcc open-mpi\n" in first.succeeds().out
    assert "installing" not in second.succeeds().out
    assert first.out.endswith(f"\n{tmp}/opt/gcc/bin/gcc-15\n")
    assert second.out.endswith(f"\n{tmp}/opt/gcc/bin/gcc-15\n")
