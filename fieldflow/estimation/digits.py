"""Numbers in the messages of checks."""


def told_apart(value: float, limit: float, digits: int = 0, style: str = "f") -> str:
    """The value with that many digits, or as many more as it takes to differ from the limit.

    >>> told_apart(1.0503, 1.05, 2), told_apart(1.3003, 1.05, 2), told_apart(99.96, 100)
    ('1.0503', '1.30', '99.96')
    """
    while abs(value - limit) > 0 and f"{value:.{digits}{style}}" == f"{limit:.{digits}{style}}":
        digits += 1
    return f"{value:.{digits}{style}}"
