"""Observables and free energies with error bars, from normalizing flows."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use: torch is slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
