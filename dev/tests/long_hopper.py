"""The slow checks of the Hopper attention kernels: every shape under several seeds, and the proof
that the tests notice if any one wait or fence is lost or weakened, also in the Ampere kernels."""

import re

import pytest
from gpusim_hopper import ORDERS, attention
from harness import build_cuda, simulate

# The PTX of each kind of wait or fence, and what replaces it. A removed wait succeeds at once.
TURNS = [
    (rb"ld\.acquire\S* (\S+), [^;]*;", rb"mov.s32 \1, 999999;"),
    (rb"ld\.acquire", b"ld.relaxed"),
    (rb"red\.release", b"red.relaxed"),
]
PIPELINES = [
    (rb"mbarrier\.try_wait\S* (\S+), [^;]*;", rb"setp.eq.u32 \1, 0, 0;"),
    (rb"wgmma\.(wait_group|fence)[^;]*;", b""),
    (rb"wgmma\.wait_group\S* 0;", b"wgmma.wait_group.sync.aligned 1;"),
    (rb"wgmma\.wait_group\S* 1;", b"wgmma.wait_group.sync.aligned 2;"),
    (rb"fence\.proxy[^;]*;", b""),
    (rb"cp\.async\.bulk\.wait_group[^;]*;", b""),
    (rb"cp\.async\.bulk\.wait_group 0;", b"cp.async.bulk.wait_group 1;"),
    (rb"\bbar\.(sync|arrive|warp\.sync)[^;]*;", b""),
]


def test_every_shape_has_the_same_bits_for_every_seed():
    orders = "--seed 0", "--seed 1 --sms 2", "--seed 2 --sms 5"
    assert len({attention(order, "") for order in orders}) == 1


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize(
    "kernel", ["hopper_forward", "hopper_backward", "flash_forward", "flash_dq", "flash_dkv"]
)
def test_every_wait_and_fence_is_needed(note, tmp, kernel, head_size):
    """The PTX in this build is plain text, so each instruction is overwritten in place."""
    folder = build_cuda("bf16", "plain-ptx", "NVCC_FLAGS=--no-compress")
    program, copy = folder / "dev/tests/attention", tmp / "attention"
    binary = program.read_bytes()
    is_hopper = kernel.startswith("hopper")
    words = "hopper pipelines" if is_hopper else "ampere pipelines"
    name = rb"%s_kernelILi%dE(?!Lb1|Li32)" % (kernel.encode(), head_size)  # those that an H100 runs
    begin = re.search(rb"\.entry _Z\d+" + name + rb"\w+\(\n", binary).start()
    end = binary.index(b"\n}\n", begin)
    right = simulate("--gpu h100", program, words).succeeds().out
    count, unnoticed = 0, []
    for pattern, replacement in TURNS + PIPELINES * is_hopper:
        for found in re.compile(pattern).finditer(binary, begin, end):
            patch = found.expand(replacement).ljust(len(found[0]))
            copy.write_bytes(binary[: found.start()] + patch + binary[found.end() :])
            copy.chmod(0o755)
            for order in ORDERS:
                result = simulate(f"--gpu h100 {order}", copy, words)
                assert "is not simulated" not in result.err, str(result)
                if result.status != 0 or result.out != right:
                    break
            else:
                before = binary[begin : found.start()].decode()
                lines = re.findall(r"inlined_at 1 (\d+)", before)[-3:]
                unnoticed.append(f"{found[0].decode()} to {patch}, inlined at lines {lines}")
            count += 1
    assert count >= (16 if is_hopper else 3) and not unnoticed, "\n".join(unnoticed)
    note(f"{count} edits")
