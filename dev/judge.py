"""Compares a file of results with a case's reference, by the measure of test_gpt_cp.cu."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from files import reject_lfs_pointer
from notes import Problem, listed, one_line, printable
from tensors import Tensors, open_safetensors

BATCH, REFERENCE = "batch.safetensors", "reference.safetensors"
ATTENTION_RESULTS = "out", "lse", "dq", "dk", "dv"

# For a tensor and for the loss, with the most precise first. fp16 has 3 bits more than bf16.
TOLERANCES = {"fp32": (1e-5, 1e-5), "fp16": (2.5e-3, 2.5e-4), "bf16": (2e-2, 2e-3)}
DTYPES = {
    torch.float64: "fp32",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
ZERO, FLOOR = 1e-5, 1e-1  # as in test_gpt_cp.cu

# Attention's results are also judged in ranges of this many tokens of one head. Late tokens have
# small values, so in a whole tensor their errors would hide behind the early ones.
RANGE = 32
RANGE_SLACK = 2  # times the tolerance, because a range averages less of the rounding
MOST_PLACES = 6  # that are listed for a tensor
PLACE = "{:4}{:>9}  {:>15}{:>9}  {:20}{}"  # a line of that list


@dataclass
class Check:
    name: str
    error: float
    tolerance: float
    note: str = ""

    def passes(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


def norm(x: Any) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def open_file(path: Path) -> tuple[dict[str, str], Tensors]:
    reject_lfs_pointer(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}, open_safetensors(path)
    except safetensors.SafetensorError as error:
        raise Problem(f"{path} is not a safetensors file: {one_line(error)}") from error


def arranged(name: str, result: Any, theirs: Any) -> Any:
    """Accepts a loss of shape (1,), and an lse of shape (batch, heads, tokens), as FlashAttention
    has it. With as many heads as tokens both orders of lse fit, so the closer one is taken."""
    if name == "loss" and result.numel() == 1:
        return result.reshape(())
    is_transposed = name == "lse" and result.ndim == 3 and result.mT.shape == theirs.shape
    if is_transposed and result.shape == theirs.shape:
        is_transposed = norm(result.mT - theirs) < norm(result - theirs)
    return result.mT if is_transposed else result


def read_results(
    path: Path, reference: Tensors, names: list[str], optional: set[str]
) -> dict[str, Any]:
    """One error names every tensor that is missing, or has the wrong shape or dtype."""
    _, stored = open_file(path)
    present = [name for name in [*names, *optional] if name in stored]
    results = {name: arranged(name, stored[name], reference[name]) for name in present}
    problems = []
    if missing := set(names) - results.keys():
        problems.append(f"it lacks {listed(missing)}")
    for name, result in results.items():
        shape = reference[name].shape
        if result.shape != shape:
            problems.append(f"{name} is {tuple(result.shape)}, but must be {tuple(shape)}")
        if result.dtype not in DTYPES:
            problems.append(f"{name} is {result.dtype}, but must be a float of 16 bits or more")
    unknown = listed(stored.keys() - reference.keys())
    if problems:
        problems += [f"the case has no {unknown}"] if unknown else []
        raise Problem(f"{path} does not fit the case: {'; '.join(problems[:20])}")
    if unknown:
        print(printable(f"note: the case has no {unknown}, so that is not judged"))
    return results


# --------------------------------------------------------------------------------------------------
# Whole tensors


def in_natural_order(name: str) -> list[Any]:
    """Layer 2 comes before layer 10."""
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def judged_parts(tensors: Tensors, names: list[str]) -> Iterator[tuple[str, Any]]:
    """The weights of Q, K and V are judged apart, and their biases together."""
    groups: dict[str, list[str]] = {}
    for name in names:
        group = re.sub(r"[qkv]_proj\.bias$", "qkv_proj.bias", name)
        groups.setdefault(group, []).append(name)
    for name, members in groups.items():
        if name.endswith("c_attn.weight"):  # GPT-2 has all three in one matrix
            for letter, part in zip("qkv", tensors[name].chunk(3, -1)):
                yield f"{name} ({letter})", part
        elif name.endswith("qkv_proj.bias"):
            yield name, torch.cat([tensors[member] for member in members])
        else:
            yield name, tensors[name]


def describe_mismatch(ours: Any, theirs: Any, tolerance: float) -> str:
    """A constant factor usually comes from confusing a sum over the ranks with their mean."""
    if not ours.isfinite().all():
        return "it is not finite"
    if not ours.any():
        return "it is all zero"
    factor = float((ours * theirs).sum() / theirs.square().sum())
    if ours.numel() > 1 and norm(ours - factor * theirs) <= tolerance * norm(ours):
        return f"it is {factor:.3g} times the reference"
    return ""


def floor_of(theirs: Any, rms: float) -> float:
    """0 for most tensors. For one that is zero except for rounding, the size that its elements'
    errors are measured against. `rms` is that of all the reference's gradients."""
    return FLOOR * rms if norm(theirs) < ZERO * rms * math.sqrt(theirs.numel()) else 0


def compare(name: str, ours: Any, theirs: Any, floor: float, tolerance: float) -> Check:
    size = floor * math.sqrt(theirs.numel()) if floor else norm(theirs)
    check = Check(name, norm(ours - theirs) / size, tolerance)
    if floor:
        check.note = "zero, so against the floor"
    elif not check.passes():
        check.note = describe_mismatch(ours, theirs, tolerance)
    return check


def compare_numbers(name: str, ours: float, theirs: float, tolerance: float) -> Check:
    return Check(name, abs(ours - theirs) / theirs, tolerance, f"{ours:.7g} against {theirs:.7g}")


# --------------------------------------------------------------------------------------------------
# Where attention's error lies


def runs_of(is_set: Any) -> list[tuple[int, int]]:
    """The first and the last index of each run of true values."""
    padded = torch.nn.functional.pad(is_set.int(), (1, 1))
    edges = padded.diff().nonzero().flatten().tolist()  # where runs start and end, in turn
    return [(first, end - 1) for first, end in zip(edges[::2], edges[1::2])]


def span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def mean_of_range(x: Any) -> Any:
    """Replaces each element of (sequences, tokens, heads) by the mean over its range of tokens."""
    tokens = x.shape[1]
    ranges = max(tokens // RANGE, 1)
    range_of = (torch.arange(tokens) // RANGE).clamp(max=ranges - 1)  # the last takes the rest
    sums = x.new_zeros(len(x), ranges, x.shape[2]).index_add_(1, range_of, x)
    return (sums / range_of.bincount()[:, None])[:, range_of]


def locate(
    name: str, ours: Any, theirs: Any, floor: float, tolerance: float
) -> tuple[Check, list[str]]:
    """Judges the worst range of tokens in any head, and describes the places that are wrong."""
    shape = *theirs.shape[:3], -1
    errors = (ours - theirs).reshape(shape).square().mean(-1).nan_to_num(math.inf, math.inf)
    squares = theirs.reshape(shape).square().mean(-1)
    sizes = mean_of_range(squares).clamp(min=floor**2)
    range_errors = (mean_of_range(errors) / sizes).sqrt()
    check = Check(f"{name}, its worst {RANGE} tokens", float(range_errors.max()), tolerance)

    # Within the ranges that fail, the tokens' own errors give the exact ends.
    token_errors = (errors / sizes).sqrt()
    range_fails = range_errors > tolerance
    is_wrong = range_fails & (token_errors > tolerance)
    places = []
    for sequence in range(len(theirs)):
        for first, last in runs_of(range_fails[sequence].any(1)):
            place = is_wrong[sequence, first : last + 1]
            tokens = first + place.any(1).nonzero().flatten()
            heads = ",".join(span(*run) for run in runs_of(place.any(0)))
            ends = span(int(tokens[0]), int(tokens[-1]))
            error, at = token_errors[sequence, tokens].amax(1).max(0)
            worst = f"{error:.1e} at {tokens[at]}"
            places.append(PLACE.format(name, sequence, ends, len(tokens), worst, heads))
    if len(places) > MOST_PLACES:
        places[MOST_PLACES:] = [f"{name:4} and {len(places) - MOST_PLACES} more places"]
    return check, places


# --------------------------------------------------------------------------------------------------
# The verdict


def tolerances_of(precision: str, tokens: int) -> tuple[float, float]:
    """A small batch averages less of the rounding."""
    gradient, loss = TOLERANCES[precision]
    if precision != "fp32" and tokens < 512:
        gradient *= 2
    return gradient, loss


def report(checks: list[Check], places: list[str], left_out: list[str]) -> bool:
    width = max(34, *(len(check.name) for check in checks))
    print(f"\n{'':{width}} {'error':>9} {'tolerance':>9}")
    for c in checks:
        verdict = ("ok" if c.passes() else "FAIL") + (f"  ({c.note})" if c.note else "")
        print(f"{c.name:{width}} {c.error:9.2e} {c.tolerance:9.2g}  {verdict}")
    if places:
        print("\nWhere the errors lie. The tokens of dk and dv are keys, and the others' queries.")
        print(PLACE.format("", "sequence", "tokens", "wrong", "worst error", "heads"))
        print("\n".join(places))
    failures = sum(not check.passes() for check in checks)
    without = f", without {listed(left_out)}" if left_out else ""
    if failures:
        print(f"\nFAIL: {failures} of {len(checks)} checks are out of tolerance{without}")
    else:
        print(f"\nPASS: all {len(checks)} checks are within tolerance{without}")
    return failures == 0


def judge(
    folder: Path, file: Path, precision: str | None, tolerance: float | None, left_out: list[str]
) -> bool:
    if not (folder / REFERENCE).is_file():
        raise Problem(f"{folder} is not a case, as it has no {REFERENCE}; `write` makes one")
    if tolerance is not None and not 0 < tolerance < 1:
        raise Problem(f"--tolerance must be above 0 and below 1, not {tolerance}")
    case, stored = open_file(folder / REFERENCE)
    if case.keys() != {"case", "tokens"}:
        raise Problem(f"{folder / REFERENCE} was not made by `write`")
    reference = dict(stored)  # each tensor is used several times, so it is read once
    is_attention = case["case"] == "attention"
    every_name = ATTENTION_RESULTS if is_attention else sorted(reference, key=in_natural_order)
    names = [name for name in every_name if name not in [*left_out, "loss"]]
    if set(left_out) - reference.keys() or not names:
        raise Problem(f"--without takes some, but not all, of {listed(every_name)}")
    optional = set() if is_attention or "loss" in left_out else {"loss"}
    results = read_results(file, reference, names, optional)

    stored_in = max((DTYPES[results[name].dtype] for name in names), key=list(TOLERANCES).index)
    precision = precision or stored_in
    default, loss_tolerance = tolerances_of(precision, int(case["tokens"]))
    if tolerance:
        loss_tolerance *= tolerance / default
    tolerance = tolerance or default
    print(printable(f"{file} against the float64 reference in {folder}, as {precision}"))

    gradients = [name for name in every_name if name not in ("out", "lse", "loss")]
    whole_norm = math.hypot(*(norm(reference[name]) for name in gradients))
    rms = whole_norm / math.sqrt(sum(reference[name].numel() for name in gradients))
    checks, places = [], []
    pairs = zip(judged_parts(results, names), judged_parts(reference, names))
    for (name, ours), (_, theirs) in pairs:
        compared = name, ours.double(), theirs.double(), floor_of(theirs, rms)
        checks.append(compare(*compared, tolerance))
        if is_attention:
            check, its_places = locate(*compared, RANGE_SLACK * tolerance)
            checks.append(check)
            places += its_places
    if "loss" in results:
        losses = float(results["loss"]), float(reference["loss"])
        checks.append(compare_numbers("loss", *losses, loss_tolerance))

    passes = report(checks, places, left_out)
    if not passes and precision == "fp32" and all(c.error < TOLERANCES["bf16"][0] for c in checks):
        print("If you computed in bf16, as under autocast, give --precision bf16.")
    return passes
