"""Shared benchmark code: timing steps on a device, and writing results."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from itertools import islice, pairwise, product, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from fastjig.runtime.hardware import describe_environment, synchronize


def wait_for_exclusive_access() -> None:
    """Under gpu.sh, block until no other job is compiling or being timed. The lock is held until this job exits."""
    if descriptor := os.environ.get("BENCH_LOCK_DESCRIPTOR"):
        import fcntl

        fcntl.flock(int(descriptor), fcntl.LOCK_EX)


def profile_kernels(steps: Iterator[Any], step_count: int = 5) -> list[dict[str, Any]]:
    """Return each CUDA kernel's launches and seconds per step, slowest first."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        list(islice(steps, step_count))
        torch.cuda.synchronize()
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    return [
        {"name": event.key[:160], "launches": event.count / step_count, "seconds": seconds / step_count}
        for event in events
        if (seconds := event.device_time_total / 1e6)
    ]


def time_steps(steps: Iterator[Any], step_count: int, device: torch.device) -> list[float]:
    """Return the seconds between the ends of consecutive steps, which includes waiting for data."""
    if device.type != "cuda":
        times = [time.perf_counter(), *(time.perf_counter() for _ in islice(steps, step_count))]
        return [end - start for start, end in pairwise(times)]

    def record_event() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    # CUDA events, because synchronizing after each step would prevent the host from queuing work ahead.
    events = [record_event(), *(record_event() for _ in islice(steps, step_count))]
    synchronize(device)
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]


def time_once(function: Callable[[], Any], device: torch.device) -> float:
    start_time = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - start_time


def time_calls(
    functions: dict[str, Callable[[], Any]], device: torch.device, seconds_each: float = 0.3, rounds: int = 3
) -> dict[str, Any]:
    """Return quantiles of each function's seconds per call. They are interleaved, so noise affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _, (name, call) in product(range(rounds), functions.items()):
        calls = (call() is None for _ in repeat(None))  # each result is freed at once
        call_seconds = min(time_steps(calls, 2, device))
        times[name] += time_steps(calls, int(np.clip(seconds_each / rounds / call_seconds, 2, 2000)), device)
    return {name: summarize_times(seconds) for name, seconds in times.items()}


def summarize_times(seconds: Sequence[float]) -> dict[str, float]:
    p10, median, p90 = np.quantile(seconds, [0.1, 0.5, 0.9]).tolist()
    return {"mean": float(np.mean(seconds)), "p10": p10, "median": median, "p90": p90}


def describe_machine(device: torch.device) -> str:
    environment = describe_environment(device)
    hardware = environment["hardware"]
    versions = ", ".join(f"{name} {number}" for name, number in environment["versions"].items())
    return f"{hardware['device']}; {hardware['processor']}, {hardware['cores']} cores; {versions}"


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the complete results to this file")


def write_results(path: Path | None, device: torch.device, content: dict[str, Any]) -> None:
    if path is None:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"date": date.today().isoformat()} | describe_environment(device) | content
    path.write_text(json.dumps(_round_floats(record), ensure_ascii=False, indent=1) + "\n")
    print(f"Wrote {path}", file=sys.stderr)


def _round_floats(record: Any) -> Any:
    return json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.7g}"))
