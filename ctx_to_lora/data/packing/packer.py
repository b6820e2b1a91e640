"""Bin packing under two budgets, into packs that are both full and randomly mixed.

Items are in a shuffled queue. A pack takes items from the front while they fit, and then the one or two items in a
lookahead window that fill it best. A hard-to-fit item soon reaches the front, so none accumulate, and items are never
sorted by size.

If items are large and similar in size, two cannot close the gap. A second pass then reselects up to all but the first
item of each pack by subset sum.
"""

import math

import numpy as np

from ctx_to_lora.data.ragged import Ragged, compute_offsets

_WINDOW = 64  # about 2,000 pairs to choose from
_PRICE_EXPONENT = 8  # makes capacity under a budget that the data cannot fill almost worthless
_TARGET_FILL = 0.998
_SUBSET_WINDOW = 256
_MAX_REPLACED_ITEMS = 8
_MAX_SUBSET_SUM = 2**16  # larger capacities are searched in coarser units


def pack_items(sizes: np.ndarray, budgets: tuple[int, int], rng: np.random.Generator, refine: bool = True) -> Ragged:
    """Return each pack's indices into `sizes` [n, 2]. Every item must fit a pack. `refine` enables the second pass."""
    order = _shuffle_balanced(sizes, rng)
    packs = _pack_queue(sizes, budgets, order.tolist(), use_subset_sum=False)
    if refine and len(packs) > math.ceil((sizes.sum(axis=0) / budgets).max() / _TARGET_FILL):
        return min(packs, _pack_queue(sizes, budgets, order.tolist(), use_subset_sum=True), key=len)
    return packs


def _pack_queue(sizes: np.ndarray, budgets: tuple[int, int], queue: list[int], use_subset_sum: bool) -> Ragged:
    """The front of `queue` is the end of the list."""
    demand = sizes.sum(axis=0) / budgets
    weights = (demand / demand.max()) ** _PRICE_EXPONENT / budgets
    table = sizes.T.astype(np.int32)
    values = (sizes @ weights).astype(np.float32)
    min_input_size = int(sizes[:, 0].min())
    inputs, contexts = sizes.T.tolist()
    axis = int(demand.argmax())  # the binding budget
    packed: list[int] = []
    counts = []
    while queue:
        input_capacity, context_capacity = budgets
        first = len(packed)
        while queue and inputs[queue[-1]] <= input_capacity and contexts[queue[-1]] <= context_capacity:
            input_capacity -= inputs[queue[-1]]
            context_capacity -= contexts[queue[-1]]
            packed.append(queue.pop())
        if len(packed) - first > 1:  # a wider gap can be filled in more ways
            queue.append(packed.pop())
            input_capacity += inputs[queue[-1]]
            context_capacity += contexts[queue[-1]]
        while input_capacity >= min_input_size and (
            indices := _find_best_pair(table, values, queue[: -_WINDOW - 1 : -1], (input_capacity, context_capacity))
        ):
            for index in indices:
                packed.append(queue.pop(-1 - index))
                input_capacity -= inputs[packed[-1]]
                context_capacity -= contexts[packed[-1]]
        assert len(packed) > first, "an item is over a budget"
        gaps = np.array([input_capacity, context_capacity])
        if use_subset_sum and gaps[axis] > (1 - _TARGET_FILL) * budgets[axis]:
            start = max(first + 1, len(packed) - _MAX_REPLACED_ITEMS)
            packed[start:] = _replace_items(packed[start:], queue, sizes, gaps, axis)
        counts.append(len(packed) - first)
    return Ragged(np.array(packed, np.int64), compute_offsets(counts))


def _replace_items(items: list[int], queue: list[int], sizes: np.ndarray, gaps: np.ndarray, axis: int) -> list[int]:
    """The subset of `items` and the front of `queue` that best fills the space of `items` and `gaps` along `axis`.

    The others go back to the queue. Nothing changes unless the subset is fuller and fits the other budget too.
    """
    candidates = [*items, *queue[: -_SUBSET_WINDOW - 1 : -1]]
    used = sizes[items].sum(axis=0)
    capacities = used + gaps
    unit = int(capacities[axis]) // _MAX_SUBSET_SUM + 1
    indices = _solve_subset_sum((-(-sizes[candidates, axis] // unit)).tolist(), int(capacities[axis]) // unit)
    chosen = [candidates[index] for index in indices]
    totals = sizes[chosen].sum(axis=0)
    if totals[axis] <= used[axis] or (totals > capacities).any():
        return items
    queue[-_SUBSET_WINDOW:] = np.delete(candidates, indices)[::-1].tolist()
    return chosen


def _solve_subset_sum(lengths: list[int], capacity: int) -> list[int]:
    """The indices of the lengths with the largest sum within `capacity`, preferring early ones."""
    mask = (2 << capacity) - 1
    reachable = [1]  # bit s of entry i: some of the first i lengths add up to s
    for length in lengths:
        reachable.append((reachable[-1] | reachable[-1] << length) & mask)
        if reachable[-1] >> capacity:
            break
    total = reachable[-1].bit_length() - 1
    indices = []
    for index in reversed(range(len(reachable) - 1)):
        if not reachable[index] >> total & 1:
            indices.append(index)
            total -= lengths[index]
    return indices


def _shuffle_balanced(sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random order that interleaves input-heavy and context-heavy items, so any range has the mean ratio."""
    order = rng.permutation(len(sizes))
    if not sizes[:, 1].any():
        return order
    imbalance = sizes[order] / sizes.sum(axis=0) @ [1, -1]
    due = np.where(imbalance > 0, imbalance.clip(min=0).cumsum(), -imbalance.clip(max=0).cumsum()) - abs(imbalance) / 2
    return order[np.argsort(due, kind="stable")]


def _find_best_pair(sizes: np.ndarray, values: np.ndarray, window: list[int], capacities: tuple[int, int]) -> list[int]:
    """Return the indices in `window`, descending, of the most valuable one or two items that fit; empty if none fit."""
    items = np.array(window, np.intp)
    inputs, contexts = sizes[:, items]
    indices = ((inputs <= capacities[0]) & (contexts <= capacities[1])).nonzero()[0]
    if len(indices) < 2:
        return indices.tolist()
    inputs = inputs[indices]
    contexts = contexts[indices]
    value = values[items[indices]]
    fit = (inputs[:, None] <= capacities[0] - inputs) & (contexts[:, None] <= capacities[1] - contexts)
    np.fill_diagonal(fit, False)
    totals = value[:, None] + value * fit  # if the second item does not fit, only the first counts
    first, second = divmod(int(totals.argmax()), len(indices))
    return sorted(indices[[first, second] if fit[first, second] else [first]].tolist(), reverse=True)
