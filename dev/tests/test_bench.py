"""The arithmetic of `make bench`, and the model of a GPU's waves. No test times anything."""

import math
import re

from bench.bench import speed_up, take_turns
from harness import build, run


def test_contenders_take_turns():
    order = []
    turns = take_turns({name: lambda name=name: order.append(name) or [1] for name in "ab"}, 3)
    assert "".join(order) == "abbaab" and turns == {"a": [[1]] * 3, "b": [[1]] * 3}


def test_a_ratio_is_taken_within_each_round():
    """In the second round the whole machine is half as fast, which cancels."""
    ours, slow, fast = [[1], [2], [1]], [[9], [9], [9]], [[3], [6], [3.3]]
    assert speed_up(ours, slow, fast, [[math.nan]] * 3) == "3.00× (3.00×–3.30×)"
    assert speed_up(ours, slow) == "9.00× (4.50×–9.00×), too noisy to tell"


def test_attention_keeps_the_sms_busy_in_the_model():
    table = run(build("fp32") / "dev/bench/waves").succeeds().out
    rows = [row for row in table.splitlines()[2:] if "balanced" not in row]
    shares = [float(share) for row in rows for share in re.findall(r"([\d.]+)%", row)]
    assert len(shares) == 8 * 4 and min(shares) >= 92, table
    assert min(map(float, re.findall(r"([\d.]+)%", table))) >= 85, table
