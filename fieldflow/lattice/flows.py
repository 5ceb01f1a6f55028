"""The flow for a field on a lattice of any shape."""

import math
from collections.abc import Callable

from torch import Tensor

from fieldflow.core.flow import Bijection, Flow
from fieldflow.flows.affine import Rescale
from fieldflow.flows.normal import TwoSidedNormal
from fieldflow.lattice.action import Action, FieldAction
from fieldflow.lattice.layers.band import Band, BandLayer, CoupledBand
from fieldflow.lattice.layers.basis import Basis
from fieldflow.lattice.layers.coupling import CheckerboardCoupling
from fieldflow.lattice.layers.spectrum import Profile, Spread, VectorSpread
from fieldflow.lattice.layers.tails import QuarticTails
from fieldflow.lattice.layers.zero_mode import RadialMode, ZeroMode
from fieldflow.lattice.levels import halvings, ladder
from fieldflow.lattice.observables import sides

LARGE_VOLUME = 256  # from here on, the weights matter more than exact shifts
COUPLINGS = 4
BANDS_PER_LEVEL = 4
SQUARED_REACH = {1: 9, 2: 5, 3: 3, 4: 1}  # by dimension: 4, 12, 14 and 8 neighbours

WallsLayer = Callable[[Tensor, Tensor], Bijection]
"""From the walkers' modes and their spectrum."""


def field_flow(action: FieldAction, points: Tensor, walls: WallsLayer | None) -> Flow:
    """The softest modes, bands from coarse to fine, the spectrum, local couplings and tails."""
    basis, tilted = Basis(action.grid.shape, **action.geometry), not action.is_even
    volume, components = action.grid.volume, action.components
    tails = []
    if isinstance(action, Action) and action.quartic and components == 1 and not walls:
        spectrum = _spectrum(basis, centred_modes(basis, points, tilted=False)[0])
        tails = [QuarticTails.of(action.quartic, spectrum)]
        points = tails[0].inverse(points)[0]
    modes, centre = centred_modes(basis, points, tilted and components == 1 and not walls)
    spectrum = _spectrum(basis, modes)
    softest: list[Bijection]
    if walls:
        softest = [walls(modes, spectrum)]
    elif components > 1:
        radial = RadialMode(16, components, tilted).match(modes[:, :components] / spectrum[0])
        softest = [radial, VectorSpread(basis.shape, **action.geometry)]
    else:
        wells = ZeroMode(bins=16, tilted=tilted).match(modes[:, 0] / spectrum[0])
        softest = [wells, Spread(basis.shape, tilted, **action.geometry)]
        if volume > 1 and not action.is_uniform:
            softest.append(Profile(volume, volume, tilted).match(modes / spectrum))
    unit = spectrum.square().mean().sqrt()
    is_all_walls = walls and volume == max(basis.shape)
    layers = [
        *softest,
        *(() if is_all_walls else (band.match(spectrum) for band in _bands(action))),
        Rescale.of((spectrum / unit).repeat_interleave(components)),
        basis,
        *_couplings(action, 0 if volume == 1 or is_all_walls else COUPLINGS),
        Rescale.of(unit.expand(volume * components), centre / math.sqrt(volume)),
        *tails,
    ]
    return Flow(
        TwoSidedNormal(volume * components, tilted and isinstance(layers[0], ZeroMode)), layers
    )


def centred_modes(basis: Basis, points: Tensor, tilted: bool) -> tuple[Tensor, float]:
    """The points' modes in float64 with mode 0 centred between the wells, and that centre."""
    points = points.double().cpu()
    modes, centre = basis.inverse(points)[0].clone(), 0.0
    if tilted:
        each = [modes[side, 0] for side in sides(points).T]
        wells = [side.mean().item() for side in each if len(side) > 0.05 * len(points)]
        centre = sum(wells) / len(wells)
    modes[:, 0] -= centre
    return modes, centre


def flow_shifts(shape: tuple[int, ...], components: int) -> tuple[int, ...]:
    """For each axis, the shift whose multiples leave a periodic flow's density unchanged.

    A shift must move every level by whole cells, or by pairs of them where it has two colours.
    """
    large = _is_large(shape, components)
    cells = [(level, 1 + large) for level in (ladder if large else halvings)(shape)]

    def fits(shift: int, axis: int) -> bool:
        return all(
            shift * level[axis] % (n * shape[axis]) == 0 for level, n in [*cells, (shape, 2)]
        )

    return tuple(
        next((shift for shift in range(1, side) if side % 2 == 0 and fits(shift, axis)), side)
        for axis, side in enumerate(shape)
    )


def _is_large(shape: tuple[int, ...], components: int) -> bool:
    return math.prod(shape) * components >= LARGE_VOLUME


def _spectrum(basis: Basis, modes: Tensor) -> Tensor:
    """Each mode's root mean square, over the components and its orbit."""
    orbit, power = basis.orbits(), modes.square().mean(0).view(-1, basis.components).mean(1)
    return (orbit.bincount(power) / orbit.bincount())[orbit].sqrt()


def _bands(action: FieldAction) -> list[BandLayer]:
    shape, geometry, tilted = action.grid.shape, action.geometry, not action.is_even
    reach, uniform = SQUARED_REACH[len(shape)], action.is_uniform
    bands: list[BandLayer] = (
        [CoupledBand(shape, c, reach, 12, tilted, uniform, **geometry) for c in ladder(shape)]
        if _is_large(shape, action.components)
        else [
            Band(shape, c, tilted, **geometry)
            for c in halvings(shape)
            for _ in range(BANDS_PER_LEVEL)
        ]
    )
    return [*bands, Band(shape, shape, tilted, **geometry)]


def _couplings(action: FieldAction, count: int) -> list[Bijection]:
    shape = action.grid.shape
    sizes = SQUARED_REACH[len(shape)], 8, not action.is_even, action.is_uniform
    return [CheckerboardCoupling(shape, n % 2, *sizes, **action.geometry) for n in range(count)]
