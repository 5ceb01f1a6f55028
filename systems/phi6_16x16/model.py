def action(phi, m2, quartic, sextic, diagonal):
    """phi^4 in Albergo's convention, with a phi^6 term and links along both diagonals."""
    links = sum((phi.roll(1, axis) - phi) ** 2 for axis in (1, 2))
    diagonals = sum((phi.roll((1, step), (1, 2)) - phi) ** 2 for step in (1, -1))
    squares = phi**2
    potential = squares * (m2 + squares * (quartic + sextic * squares))
    return (links + diagonal * diagonals + potential).sum((1, 2))
