"""Joining the units of a period that would otherwise fetch the same objects."""

import numpy as np

from rasterbatch_workers.core.arrays import Floats, Ints, group_starts

# One worker reads a whole unit, so larger ones would leave the other workers idle.
_MAX_SCENES = 64
_MAX_BYTES = 2**31


def joined(units: Ints, scenes: Ints, scene_bytes: Floats, unit_count: int) -> Ints:
    """Return, for each unit, the lowest number of the units that it is joined with.

    `units` and `scenes` are the pairs of a unit and a scene that it is likely to read.
    """
    leaders = list(range(unit_count))
    order = np.lexsort((units, scenes))
    units, scenes = units[order], scenes[order]
    readers = [each for each in np.split(units, group_starts(scenes)[1:]) if len(each) > 1]
    if not readers:
        return np.array(leaders, np.int64)
    read: list[set[int]] = [set() for _ in leaders]
    for unit, scene in zip(units.tolist(), scenes.tolist(), strict=True):
        read[unit].add(scene)

    def leader_of(unit: int) -> int:
        while leaders[unit] != unit:
            unit = leaders[unit]
        return unit

    for first, *others in (each.tolist() for each in readers):
        for other in others:
            low, high = sorted(map(leader_of, (first, other)))
            both = read[low] | read[high]
            if len(both) <= _MAX_SCENES and scene_bytes[list(both)].sum() <= _MAX_BYTES:
                leaders[high], read[low] = low, both
    return np.array(list(map(leader_of, range(unit_count))), np.int64)
