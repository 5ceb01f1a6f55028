"""What a user's action shows of itself: its symmetries, its boundaries and its free field.

The symmetries shape the flow and give the checks their images. Walkers start in the wells, so one
that is missed here is missed by the checks too. A poor guess at the rest only makes a poorer flow.
"""

import itertools
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.function import BatchFunction
from fieldflow.core.target import value_and_gradient
from fieldflow.lattice.action import FieldAction
from fieldflow.lattice.grid import LONGEST_SLOW_SIDE, Grid
from fieldflow.lattice.layers.basis import Basis, Boundary, coordinates

Move = Callable[[Tensor], Tensor]
"""Of configurations (batch, *shape)."""

MIRROR = "Z2 symmetry"
SIZES = torch.logspace(-4, 4, 257, dtype=torch.float64)  # of the fields that are tried
PLACES = torch.cat([-SIZES.flip(0), SIZES.new_zeros(1), SIZES])
FAR = (1e4, 1e7)  # sizes of the field, between which the action must rise
TRIALS, PROBES = 8, 16
COMPETING = 0.5  # kT a site above the lowest uniform well, which entropy could make up


class ProbedAction(FieldAction):
    """Each attribute is found when it is first read, from fixed random fields on the CPU."""

    components = 1

    def __init__(self, function: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> None:
        self.function, self.shape = function, shape

    def __call__(self, configurations: Tensor) -> Tensor:
        return self.function(configurations)

    @cached_property
    def symmetries(self) -> dict[str, Move]:
        """By name, those of the candidates that leave the action unchanged."""
        axes = [axis for axis, side in enumerate(self.shape, 1) if side > 1]
        moves: dict[str, Move] = {MIRROR: torch.neg}
        moves |= {_shift(a - 1): partial(torch.roll, shifts=1, dims=a) for a in axes}
        moves |= {f"reflection of axis {a - 1}": partial(torch.flip, dims=[a]) for a in axes}
        moves |= {
            _swap(a - 1, b - 1): partial(torch.transpose, dim0=a, dim1=b)
            for a, b in itertools.combinations(axes, 2)
            if self.shape[a - 1] == self.shape[b - 1]
        }
        return {name: move for name, move in moves.items() if self._keeps(move)}

    @cached_property
    def is_even(self) -> bool:  # type: ignore[override]
        return MIRROR in self.symmetries

    @cached_property
    def is_uniform(self) -> bool:  # type: ignore[override]
        return all(
            self.is_periodic_along(axis) or self._is_twisted(axis)
            for axis in range(len(self.shape))
        )

    @cached_property
    def is_isotropic(self) -> bool:  # type: ignore[override]
        pairs = itertools.combinations(range(len(self.shape)), 2)
        return all(_swap(*pair) in self.symmetries for pair in pairs)

    def is_periodic_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or _shift(axis) in self.symmetries

    @cached_property
    def grid(self) -> Grid:  # type: ignore[override]
        return Grid(self.shape, tuple(map(self._boundary, range(len(self.shape)))))

    @cached_property
    def wells(self) -> tuple[float, ...]:  # type: ignore[override]
        """With those of its even part, where fluctuations may restore a well that a field hides."""
        heights = self._multiples(PLACES)
        lowest = {*self._minima(heights), *self._minima((heights + heights.flip(0)) / 2)}
        ranked = sorted(lowest or {len(SIZES)}, key=lambda index: (heights[index].item(), -index))
        return tuple(PLACES[ranked].tolist())

    @cached_property
    def staggered_wells(self) -> list[Tensor]:
        """Fields that alternate in sign along some axes, and compete with the uniform wells."""
        highest = self._multiples(torch.tensor(self.wells)).min() + COMPETING * self.grid.volume
        sites, found = coordinates(self.shape), []
        for axes in itertools.product(*((0, 1) if side > 1 else (0,) for side in self.shape)):
            if any(axes):
                signs = (-1.0) ** (sites @ torch.tensor(axes)).view(self.shape)
                heights = self._multiples(PLACES, signs)
                wells = [n for n in self._minima(heights) if heights[n] < highest]
                found += [size * signs for size in PLACES[wells].abs().unique() if size]
        return found

    def _minima(self, heights: Tensor) -> list[int]:
        """The middle of each stretch between a fall and a rise that are both beyond rounding."""
        steps = heights.diff()
        slopes = (steps.abs() > self._rounding * (heights[1:].abs() + 1)).nonzero()[:, 0].tolist()
        return [(a + b + 1) // 2 for a, b in itertools.pairwise(slopes) if steps[a] < 0 < steps[b]]

    @cached_property
    def kinetic(self) -> Tensor:  # type: ignore[override]
        """The Hessian's diagonal among the modes, from random signs, less its least value."""
        basis = Basis(self.shape, **self.geometry)
        orbit = basis.orbits()
        signs = self._noise(PROBES).flatten(1).sign()
        response = self._hessian_times(basis(signs)[0].unflatten(1, self.shape))
        diagonal = (signs * basis.inverse(response.flatten(1))[0]).mean(0)
        diagonal = (orbit.bincount(diagonal) / orbit.bincount())[orbit]
        return diagonal - diagonal.min()

    @cached_property
    def mass_squared(self) -> float:  # type: ignore[override]
        """The one that minimises a bound on the free energy, as in the Hartree approximation."""
        basis, noise = self.grid.basis(), self._noise(TRIALS).flatten(1).sign()
        shares = torch.linspace(0, 1, 5 if self.wells[0] else 1, dtype=torch.float64)

        def free_energy(mass_squared: Tensor) -> float:
            spectrum = (self.kinetic + mass_squared).rsqrt()
            waves = basis(torch.cat([noise, -noise]) * spectrum)[0].unflatten(1, self.shape)
            energies = torch.stack([self(waves + share * self.wells[0]).mean() for share in shares])
            return (energies.nan_to_num(torch.inf).min() - spectrum.log().sum()).item()

        coarse = min(SIZES[::16] ** -2, key=free_energy)
        return float(min(coarse * torch.logspace(-1, 1, 17), key=free_energy))

    def _boundary(self, axis: int) -> Boundary:
        """From how the first slice pulls on the last, and on the whole of the lattice."""
        side = self.shape[axis]
        if side < 3 or _shift(axis) in self.symmetries:
            return "periodic"
        sources = torch.zeros(2, *self.shape, dtype=torch.float64)
        sources[0].select(axis, 0).fill_(1)
        sources[1] = 1
        pulls = self._hessian_times(sources).movedim(axis + 1, 1)[..., None].flatten(2).mean(2)
        inner, across = pulls[0, 1], pulls[0, -1]
        is_open = (pulls[1, 0] - pulls[1, side // 2]).abs() < inner.abs() / 2
        if across.abs() > inner.abs() / 10 or not inner:
            is_twisted = across * inner < 0 and side <= LONGEST_SLOW_SIDE
            return "antiperiodic" if is_twisted else "periodic"
        return "open" if is_open and side <= LONGEST_SLOW_SIDE else "fixed"

    def _is_twisted(self, axis: int) -> bool:
        """Whether a shift is a symmetry, if the slice that it carries round changes sign."""

        def twisted_shift(fields: Tensor) -> Tensor:
            moved = fields.roll(1, axis + 1)
            moved.select(axis + 1, 0).neg_()
            return moved

        return self._keeps(twisted_shift)

    def _keeps(self, move: Move) -> bool:
        """On rough fields of several sizes, with and without a mean."""
        size = max(*map(abs, self.wells), 1.0)
        scales = (size * torch.logspace(-2, 0.5, TRIALS)).view(-1, *[1] * len(self.shape))
        fields = torch.cat([scales * self._noise(TRIALS), scales * (1 + 0.3 * self._noise(TRIALS))])
        before, after = self(fields), self(move(fields))
        return torch.allclose(before, after, self._rounding, self._rounding)

    @cached_property
    def _rounding(self) -> float:
        """Relative. A function that works in float32 gives numbers that fit in it."""
        values = self(self._noise(TRIALS))
        return 1e-5 if (values == values.float()).all() else 1e-11

    def _hessian_times(self, directions: Tensor) -> Tensor:
        """At the lowest well, by differences of the gradient."""
        step = 1e-2 * max(abs(self.wells[0]), 0.1)
        ahead, behind = (
            value_and_gradient(self, self.wells[0] + sign * step * directions)[1]
            for sign in (1, -1)
        )
        return ((ahead - behind) / (2 * step)).nan_to_num(0, 0, 0)

    def _multiples(self, factors: Tensor, pattern: Tensor | float = 1.0) -> Tensor:
        """The action of each multiple of a pattern."""
        fields = factors.double().view(-1, *[1] * len(self.shape)).expand(-1, *self.shape)
        return torch.cat([self(part * pattern) for part in fields.split(16)]).nan_to_num(torch.inf)

    def _noise(self, count: int) -> Tensor:
        generator = torch.Generator().manual_seed(count)
        return torch.randn(count, *self.shape, generator=generator, dtype=torch.float64)


def require_normalisable(action: BatchFunction, shape: tuple[int, ...]) -> None:
    """Along a few directions, which catch a missing mass term or a wrong sign."""
    steps = coordinates(shape).sum(1).view(shape)
    directions = {
        "the whole field": steps >= 0,
        "a field that alternates in sign": (-1) ** steps,
        "the field at one site": steps == 0,
    }
    for (name, direction), sign in itertools.product(directions.items(), (1, -1)):
        near, far = action(torch.stack([sign * size * direction.double() for size in FAR]))
        if far <= near + 1 and far != torch.inf:
            raise InputError(
                f"{action.key}: does not rise as {name} grows without limit, so exp(-S) cannot be "
                "normalised. It must give S and not -S, with a term that confines the field"
            )


def _shift(axis: int) -> str:
    return f"shift along axis {axis}"


def _swap(first: int, second: int) -> str:
    return f"swap of axes {first} and {second}"
