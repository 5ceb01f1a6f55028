"""What a domain says of a library: one input file that holds many systems."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Member(NamedTuple):
    """One system of a library, as read from the text alone. It may yet be refused."""

    name: str
    source: str
    """Where the user finds it, such as a file's name and a line."""
    keys: Mapping[str, Any] = {}
    """The keys of the `system` block that it sets in place of the library's key."""
    text: str | None = None
    """Or else the content of a file that holds it alone, in the library's format."""
