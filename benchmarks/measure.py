"""Timing side by side, and printing the result as a Markdown table."""

import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def side_by_side(contenders: Mapping[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """The best microseconds per call of each. They take turns, so that a busy spell slows all alike."""
    timers = {name: timeit.Timer(call) for name, call in contenders.items()}
    calls = {name: _calls_for_a_round(timer) for name, timer in timers.items()}
    seconds = [{name: timers[name].timeit(calls[name]) / calls[name] for name in timers} for _ in range(rounds)]
    return {name: min(each[name] for each in seconds) * 1e6 for name in timers}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)


def _calls_for_a_round(timer: timeit.Timer) -> int:
    calls = 1
    timer.timeit(1)
    while timer.timeit(calls) < 0.02:
        calls *= 4
    return calls


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)
