"""What the tools tell their user: errors, and what was guessed, changed or left out on the way."""

import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable

counts: Counter[str] = Counter()
first_seen: dict[str, str] = {}


class Problem(Exception):
    """What is wrong with the input, and what to do about it."""


def one_line(error: Exception) -> str:
    """A library's whole message, because the remedy is often on its later lines."""
    text = textwrap.shorten(str(error), 1000) or type(error).__name__
    gated = re.search(r"\bgated\b", text)
    return text + ("; ask for access on its page, then run `hf auth login`" if gated else "")


def printable(text: object) -> str:
    """A message may quote a user's file, whose escape codes must not reach the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def listed(items: Iterable[str]) -> str:
    shown = sorted(items)
    return ", ".join(shown[:20]) + (f" and {len(shown) - 20} more" if shown[20:] else "")


def warn(message: str, where: str, count: int = 1) -> None:
    """For what may change what the model learns."""
    add(f"warning: {message}", where, count)


def note(message: str, where: str) -> None:
    add(f"note: {message}", where, 1)


def add(line: str, where: str, count: int) -> None:
    if count:
        counts[line] += count
        first_seen.setdefault(line, where)


def print_notes() -> None:
    """Prints each message once, with its count and its first case."""
    sys.stdout.flush()
    for line, count in counts.items():
        cases = f"{count:,} times, first in" if count > 1 else "once, in"
        print(printable(f"{line} ({cases} {first_seen[line]})"), file=sys.stderr)
    counts.clear()
    first_seen.clear()
