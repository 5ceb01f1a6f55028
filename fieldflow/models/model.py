"""A density on plain coordinates: what users' own targets and the paper's share."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Bijection, Flow
from fieldflow.core.options import Options, Whole
from fieldflow.core.runtime import random_stream
from fieldflow.core.system import Derived, System, TrainingStyle, mean_of
from fieldflow.core.target import Target, pullback
from fieldflow.flows.affine import Whitening
from fieldflow.flows.generic import AffineCouplings, Marginals, Mixture, Torus
from fieldflow.flows.normal import StandardNormal
from fieldflow.kernels.tuning import warm_up
from fieldflow.kernels.walkers import FILL_EVERY_MODE, LocalMoves, settling_kernel
from fieldflow.models.nested import Nested
from fieldflow.models.search import Modes, Search, distinct
from fieldflow.models.states import StateSearch

MOST_DIMENSIONS, MOST_RECORDED, MOST_REPORTED = 1024, 256, 10
MOST_MODES_IN_A_FLOW = 32
WALKERS, ROUNDS, STEPS_PER_ROUND = 128, 4, 24
MOST_STATE_ROWS = 32

Dimension = Annotated[Whole, Field(ge=1, le=MOST_DIMENSIONS)]


class Survey(NamedTuple):
    modes: Modes
    walkers: Tensor
    """At rest, (walker, mode, dim)."""
    flaw: str | None = None
    in_pieces: bool = False
    """Whether seams cut the modes into too many parts to list, so that these are only some."""


class Model(Options, System):
    """It finds its own modes, on first use and whatever the seed of the run."""

    size: Dimension = Field(alias="dim")

    default_precision: ClassVar = "float64"  # a narrow mode far from zero is beyond float32
    has_unknown_modes: ClassVar[bool] = True

    @abstractmethod
    def summary(self) -> str: ...

    def guesses(self) -> Tensor | None:
        """Points from which to climb."""
        return None

    def twins(self, peaks: Tensor) -> Tensor | None:
        """Points at which these peaks must come again, or None if they are too many."""
        return peaks[:0]

    def divergence(self, modes: Modes) -> str | None:
        """Why the integral is infinite, if a search from these modes shows that."""
        return None

    @property
    def configuration_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @cached_property
    def _surveys(self) -> list[Survey]:
        return []

    @property
    def survey(self) -> Survey:
        return self._survey(self.log_prob, torch.device("cpu"))

    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        survey = self._survey(target, generator.device)
        pool = survey.walkers.to(generator.device)
        walkers, modes = pool.shape[:2]
        index = torch.arange(count, device=pool.device)
        shuffled = torch.randperm(walkers, generator=generator, device=pool.device)
        mode = index % modes if count >= modes else index * modes // count
        if count >= self.coverage_walkers:  # light modes must not thin out the heavy ones' walkers
            shares = survey.modes.log_masses.softmax(0).to(pool.device)
            mode[count // 2 :] = torch.multinomial(
                shares, count - count // 2, True, generator=generator
            )
        points = pool[shuffled[index // modes % walkers], mode]
        if count < FILL_EVERY_MODE:
            return points
        early, late = points.tensor_split([FILL_EVERY_MODE - len(self._state_rows)])
        return torch.cat([early, self._state_rows.to(points), late])[:count]

    def preconditioner(self) -> Bijection:
        return self._whitening()

    def _whitening(self) -> Whitening:
        """By the mean of the modes' precisions, so that no mode is too narrow for a step."""
        modes = self.survey.modes
        roots = modes.matrices.inverse().mT.flatten(0, 1) / len(modes) ** 0.5
        triangle = torch.linalg.qr(roots).R
        triangle = triangle * triangle.diag().sign()[:, None]
        return Whitening.of(modes.centres.mean(0).cpu(), triangle.inverse().T.cpu())

    def build_flow(self, points: Tensor) -> Flow:
        flow = self._flow_for_modes(points)
        flow.register_load_state_dict_pre_hook(_require_same_modes)
        return flow

    def _flow_for_modes(self, points: Tensor) -> Flow:
        """RealNVP and a spline for each coordinate, in the units of each mode."""
        modes, whitening = self.survey.modes[:MOST_MODES_IN_A_FLOW], self._whitening()
        layers, hidden = 6, min(128, 32 + 2 * self.size)
        if len(modes) == 1:
            shapes = [AffineCouplings(self.size, layers, hidden), Marginals(self.size), whitening]
            return Flow(StandardNormal(self.size), shapes)
        centres, _ = whitening.inverse(modes.centres.cpu())
        matrices = modes.matrices.cpu() @ whitening.inverse_matrix
        mixture = Mixture(self.size, len(modes), layers - 2, hidden)
        return Flow(mixture.match(centres, matrices, modes.log_masses.cpu()), [whitening])

    @property
    def training_style(self) -> TrainingStyle:
        return TrainingStyle(walkers=128)

    @property
    def coverage_walkers(self) -> int:
        return 2048  # a general flow misses thin tails, not only whole modes

    @property
    def traceable(self) -> bool:
        return False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ()

    def in_states(self, points: Tensor) -> Tensor:
        return points.new_zeros(len(points), 0, dtype=torch.bool)

    def in_state(self, index: int, points: Tensor) -> Tensor:
        """For a search, whose points may be too far out for the user's function."""
        return self.in_states(points)[:, index]

    def observe(self, points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        coordinates = self.configurations(points)[:, :MOST_RECORDED].T.clone()
        return {f"x.{index}": row for index, row in enumerate(coordinates)} | {"log_prob": log_prob}

    @property
    def reported(self) -> dict[str, Derived]:
        return dict(list(self.optional.items())[: min(self.size, MOST_REPORTED)])

    @property
    def optional(self) -> dict[str, Derived]:
        names = [*(f"x.{index}" for index in range(min(self.size, MOST_RECORDED))), "log_prob"]
        return {name: mean_of(name) for name in names}

    def caveats(self) -> list[str]:
        if not self.has_unknown_modes:
            return []
        count = len(self.survey.modes)
        modes = "modes" if self.survey.in_pieces else f"{count} mode{'s' * (count > 1)}"
        return [
            f"the results cover the {modes} that a search found. If you know of a narrow one far "
            "away, give it under starting_points"
        ]

    def describe(self) -> dict[str, str]:
        return {"system": f"{self.summary()}, in {self.size} dimensions"}

    def _survey(self, target: Target, device: torch.device) -> Survey:
        if not self._surveys:
            generator, guesses = random_stream(0, "survey", device), self.guesses()
            search = Search(target, self.size, self.differentiable, generator)
            modes = search.modes(
                None if guesses is None else guesses.to(device, torch.float64),
                self.has_unknown_modes,
            )
            if flaw := self.divergence(modes):  # walkers would run off, and no count of modes holds
                top = modes[[int(target(modes.centres).argmax())]]
                self._surveys.append(Survey(top, top.centres[None], flaw))
            else:
                if (twins := self.twins(modes.peaks)) is not None:
                    modes = search.extended(modes, twins)
                confined = False
                if self.has_unknown_modes:
                    stream = random_stream(0, "hidden modes", device)
                    nested = Nested(replace(search, generator=stream))
                    modes = nested.added_to(self._with_states_modes(modes, nested.search))
                    confined = len(modes) <= MOST_MODES_IN_A_FLOW and nested.any_among(modes)
                self._surveys.append(
                    _refined(modes, search, confined)._replace(in_pieces=twins is None)
                )
        return self._surveys[0]

    def _with_states_modes(self, modes: Modes, search: Search) -> Modes:
        """With any that are hidden in named states, however light they are."""
        for state in self._state_searches(search):
            if len(hidden := state.hidden_modes(modes)):
                if (twins := self.twins(hidden.peaks)) is not None:
                    hidden = search.extended(hidden, twins)
                modes = distinct(modes + hidden, negligible=math.inf)
        return modes

    def _state_searches(self, search: Search) -> list[StateSearch]:
        guesses = self.guesses()
        guesses = torch.empty(0, self.size) if guesses is None else guesses
        guesses = guesses.to(search.generator.device, torch.float64)
        states = range(len(self.state_names))
        return [StateSearch(search, partial(self.in_state, index), guesses) for index in states]

    @cached_property
    @torch.no_grad()
    def _state_rows(self) -> Tensor:
        """Starting points in the states that are only the tail of a mode, and so have no others."""
        modes, walkers, flaw, _ = self.survey
        pool = walkers.flatten(0, 1)
        if flaw or not self.state_names:
            return pool[:0]
        generator = random_stream(0, "tails", pool.device)
        search = Search(self.log_prob, self.size, self.differentiable, generator)
        heights = self.log_prob(pool).view(walkers.shape[:2])
        resting, tails = [pool[:0]], [pool[:0]]
        for state in self._state_searches(search):
            inside = state.contains(pool)
            held = inside.view_as(heights).all(0).any() and len(modes) <= MOST_STATE_ROWS
            if not inside.any():
                tails.append(state.tail_point(modes, heights.median(0).values.min()))
            elif not held:
                resting.append(pool[inside][:1])
        if len(rows := torch.cat(tails)):
            # A walker that is stranded out there would pass for weight that the flow has missed.
            whitening = self._whitening().to(pool)
            kernel, stride = settling_kernel(
                pullback(self.log_prob, whitening), self.differentiable
            )
            moves = LocalMoves(kernel, whitening, stride)
            ends = moves.warmed_up(torch.cat([rows, pool[:WALKERS]]), generator)[0][: len(rows)]
            rows = rows[self.log_prob(ends) > heights.min() - 5]
        return torch.cat([rows, *resting])[:MOST_STATE_ROWS]


def _require_same_modes(flow: nn.Module, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A checkpoint is loaded into a new flow, whose layers depend on the number of modes."""
    if isinstance(flow.base, Torus) != (f"{prefix}base.directions" in weights):
        raise InputError(
            "system: the stored training was for another kind of flow on the periodic "
            "coordinates. It cannot be continued, so start a new run"
        )
    own = flow.state_dict().get("base.logits", [0])
    stored = weights.get(f"{prefix}base.logits", [0])
    if len(own) != len(stored):
        raise InputError(
            f"system: the search now finds {len(own)} modes, and the stored training was for "
            f"{len(stored)}. It cannot be continued, so start a new run"
        )


@torch.no_grad()
def _refined(modes: Modes, search: Search, confined: bool) -> Survey:
    """Fit each Gaussian to walkers in its mode, since the curvature at one point can mislead."""
    count, generator, dim = max(4, WALKERS // len(modes)), search.generator, search.dim
    centres, matrices = modes.centres, modes.matrices

    def placed(latent: Tensor) -> Tensor:
        return (latent.view(len(modes), -1, dim) @ matrices + centres[:, None]).flatten(0, 1)

    def own_share(latent: Tensor) -> Tensor:
        """Of the density. Walkers that hopped between nested modes would blur their Gaussians."""
        points = placed(latent)
        if not confined:
            return search.target(points)
        shares = modes.log_densities(points).log_softmax(0).view(len(modes), len(modes), count)
        return search.target(points) + shares.diagonal().T.flatten()

    latent = torch.empty_like(centres.repeat(count, 1)).normal_(generator=generator)
    latent = torch.where(search.target(placed(latent)).isfinite()[:, None], latent, 0.0)
    kernel, thinning = settling_kernel(own_share, search.differentiable)
    kernel = replace(kernel, step_size=0.5 * dim**-0.25)
    for _ in range(ROUNDS):
        kernel, state = warm_up(
            kernel, kernel.start(latent), thinning * STEPS_PER_ROUND // 2, generator
        )
        trace = []
        for step in range(thinning * STEPS_PER_ROUND // 2):
            state, _ = kernel.step(state, generator)
            if step % thinning == 0:
                trace.append(state.position.view(len(modes), count, dim))
        mean, root = _moments(torch.cat(trace, 1), independent=3 * count)
        latent = torch.linalg.solve(root, trace[-1] - mean[:, None], left=False).flatten(0, 1)
        centres, matrices = centres + (mean[:, None] @ matrices)[:, 0], root @ matrices
    walkers = placed(latent).view(len(modes), count, dim).transpose(0, 1)
    return Survey(replace(modes, centres=centres, matrices=matrices), walkers)


def _moments(trace: Tensor, independent: int) -> tuple[Tensor, Tensor]:
    """The mean and a root of the covariance, each kept only as far as it stands above the noise."""
    mean, eye = trace.mean(1), torch.eye(trace.shape[2]).to(trace)
    centred = trace - mean[:, None]
    covariance = centred.mT @ centred / trace.shape[1]
    spread = covariance.diagonal(dim1=1, dim2=2).clamp(min=1e-4).sqrt()
    correlation = covariance / (spread[:, None] * spread[:, :, None]) * (1 - eye)

    def shrunk(values: Tensor, entries: int) -> Any:
        signal = values.flatten(1).square().sum(1).clamp(min=1e-300)
        factor = (1 - 2 * entries / independent / signal).clamp(0, 0.99)
        return values * factor.view(-1, *[1] * (values.ndim - 1))

    dim = len(eye)
    root = torch.linalg.cholesky(eye + shrunk(correlation, dim * (dim - 1))).mT
    return shrunk(mean / spread, dim) * spread, root * shrunk(spread.log(), dim).exp()[:, None]
