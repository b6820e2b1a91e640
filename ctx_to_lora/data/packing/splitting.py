"""Splitting lists of lengths into consecutive runs with a bounded sum."""

import numpy as np

from ctx_to_lora.data.ragged import compute_offsets


def split_runs(
    lengths: np.ndarray, lists: np.ndarray, caps: np.ndarray | int, max_count: int | None = None
) -> np.ndarray:
    """Offsets into `lengths` of the fewest runs that stay in one list, within its cap and `max_count`.

    `lists` holds the offsets of the lists. No single length may be over its cap.
    """
    totals = compute_offsets(lengths)
    starts = lists[:-1]
    ends = lists[1:]
    caps = np.broadcast_to(caps, starts.shape)
    is_start = np.zeros(len(totals), bool)
    is_start[-1] = True
    while (unfinished := starts < ends).any():  # each round takes one run from every list
        starts = starts[unfinished]
        ends = ends[unfinished]
        caps = caps[unfinished]
        is_start[starts] = True
        reach = np.searchsorted(totals, totals[starts] + caps, side="right") - 1
        starts = reach if max_count is None else np.minimum(reach, starts + max_count)
    return np.flatnonzero(is_start)


def split_evenly(lengths: np.ndarray, lists: np.ndarray, cap: int) -> np.ndarray:
    """Like `split_runs`, with runs of more equal size: a run just under `cap` leaves a gap too small to fill."""
    counts = np.diff(np.searchsorted(split_runs(lengths, lists, cap), lists))
    shares = -(-np.add.reduceat(lengths, lists[:-1]) // counts)
    return split_runs(lengths, lists, np.minimum(cap, shares + np.maximum.reduceat(lengths, lists[:-1])))
