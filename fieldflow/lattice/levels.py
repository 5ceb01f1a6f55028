"""The coarse lattices on which a periodic flow moves its long wavelengths, coarsest first."""

import itertools

Shape = tuple[int, ...]

COARSEST_SIDE = 4


def halvings(shape: Shape) -> list[Shape]:
    """Even sides only halve exactly, which keeps the flow's symmetry under short shifts."""
    levels = [shape]
    while True:
        coarser = tuple(
            (side + 1) // 2 if side > COARSEST_SIDE and (side % 2 == 0 or fine % 2) else side
            for side, fine in zip(levels[0], shape, strict=True)
        )
        if coarser == levels[0]:
            return levels[:-1] or levels
        levels.insert(0, coarser)


def ladder(shape: Shape) -> list[Shape]:
    """Even sides near 3/4, 1/2, 3/8, ... of the lattice's.

    Their grids do not line up, so the aliasing of one level is not that of the next. That more than
    halves the variance of the log weights, at the price of the symmetry under shifts.

    >>> [side for side, _ in ladder((32, 32))]
    [4, 6, 8, 12, 16, 24]
    """
    coarsest = tuple(min(side, COARSEST_SIDE) for side in shape)
    levels: list[Shape] = []
    for step in itertools.count():
        ratio = (0.75, 0.5)[step % 2] / 2 ** (step // 2)
        sides = (2 * round(side * ratio / 2) for side in shape)
        level = tuple(map(max, sides, coarsest))
        if level not in levels:
            levels.insert(0, level)
        if level == coarsest:
            break
    return levels
