"""What a domain gives the engine."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fieldflow.core.flow import Bijection, Flow
from fieldflow.core.target import Target


class Derived(NamedTuple):
    """A function of the means of the named observables."""

    function: Callable[..., float]
    observables: tuple[str, ...]


class TrainingStyle(NamedTuple):
    """How a domain's flows are best trained."""

    walkers: int = 64
    rare_share: float = 0.025
    """The least share of the flow's draws that each metastable state gets."""
    region_share: float = 0.0
    """The share that each region of `in_regions` is lifted towards."""
    hottest: float = 1.0
    """Training cools from this multiple of the temperature."""
    compiles_flow: bool = True
    """Whether a long run compiles the flow as well as the target."""
    setup_evaluations: int = 0
    """Configurations that were scored to build the system."""


class System(ABC):
    """A target with its default flow, starting points, observables and named states.

    Points are flat, (batch, dim). Methods follow the device and dtype of the points they get.
    """

    default_precision: ClassVar = "float32"
    stored_numbers: ClassVar = 30
    """For each coordinate of a point, in a pass through the flow that keeps its gradients."""
    has_light_tails: ClassVar = False
    """Whether each of its own observables is known to have a finite variance."""

    @property
    @abstractmethod
    def configuration_shape(self) -> tuple[int, ...]:
        """The shape of one configuration, as users' observables see it."""

    @property
    def dim(self) -> int:
        return math.prod(self.configuration_shape)

    def configurations(self, points: Tensor) -> Tensor:
        return points.reshape(-1, *self.configuration_shape)

    def points(self, configurations: Tensor) -> Tensor:
        """The inverse of `configurations`."""
        return configurations.flatten(1)

    def prepare(self) -> None:  # noqa: B027
        """Run and check any code of the user's, which merely building the system never does."""

    @property
    def differentiable(self) -> bool:
        return True

    @property
    def own_flow(self) -> Flow | None:
        """The user's flow, which takes the place of `build_flow`."""
        return None

    @abstractmethod
    def log_prob(self, points: Tensor) -> Tensor:
        """The unnormalised log density, (batch,) in float64."""

    @abstractmethod
    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        """Points spread evenly over every mode. The checks rely on none being left out.

        The modes take turns, so that the first few points are as well spread as all. A named state
        in which no point starts, and which no walker or draw enters, puts every estimate in doubt.
        A search for the points scores them with `target`, which is `log_prob` with a counter.
        """

    def images(self, points: Tensor) -> dict[str, Tensor]:
        """The points under each known symmetry of the density, by the symmetry's name."""
        return {}

    def flaw(self) -> str | None:
        """Why the density has no finite integral, if a search shows that."""
        return None

    @abstractmethod
    def preconditioner(self) -> Bijection:
        """A fixed map from coordinates in which the target has roughly unit scales."""

    @abstractmethod
    def build_flow(self, points: Tensor) -> Flow:
        """An untrained flow, with its scales set from points that are at rest in their modes."""

    def align_with(self, module: nn.Module) -> None:  # noqa: B027
        """Where the coordinates hold a free choice, make the one that this flow or map rests on."""

    def check_start(self, flow: Flow) -> None:
        """Refuse a flow that `flow_from` cannot use."""
        flow.require_dim(self.dim)

    def flow_from(self, start: Flow, points: Tensor) -> Flow:
        """Like `build_flow`, but going on from one that was trained before."""
        return copy.deepcopy(start)

    def smaller(self) -> "System | None":
        """A cheaper system, whose trained flow is a good start for this one."""
        return None

    @property
    @abstractmethod
    def state_names(self) -> tuple[str, ...]:
        """Free-energy differences are measured from the first state."""

    @abstractmethod
    def in_states(self, points: Tensor) -> Tensor:
        """Whether each point lies in each state, (batch, states)."""

    def in_regions(self, points: Tensor) -> Tensor:
        """Membership of unnamed regions that may hold rare basins, (batch, regions)."""
        return points.new_zeros(len(points), 0, dtype=torch.bool)

    def forms_like(self, points: Tensor) -> list[nn.Module]:
        """For basins that the user has not named, such as a ring's folds.

        Each maps points of this device and dtype to their membership, (batch, forms).
        """
        return []

    @abstractmethod
    def observe(self, points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        """The system's own observables, each (batch,)."""

    def observe_with_states(
        self, points: Tensor, log_prob: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """`observe` and `in_states` at once, for a domain in which they share work."""
        return self.observe(points, log_prob), self.in_states(points)

    @property
    @abstractmethod
    def reported(self) -> dict[str, Derived]:
        """The system's own estimates, by name."""

    @property
    def optional(self) -> dict[str, Derived]:
        """More of them, which a run reports only when they are asked for."""
        return {}

    @property
    def angles(self) -> dict[str, tuple[float, float]]:
        """The observables that are periodic, each with the two ends of its period."""
        return {}

    @property
    def curves(self) -> tuple[str, ...]:
        """Families NAME.0, NAME.1, ... of optional estimates, which a run writes as tables."""
        return ()

    @property
    def log_z_multiples(self) -> dict[str, float]:
        return {"log_z": 1.0}

    @property
    def quantities(self) -> tuple[str, ...]:
        """The name of everything that a run estimates by default."""
        differences = (f"delta_f.{name}" for name in self.state_names[1:])
        return (*self.log_z_multiples, *differences, *self.reported)

    @property
    def surfaces(self) -> tuple[tuple[str, ...], ...]:
        """Angles in degrees, singly or in pairs, along which a run writes the free energy."""
        return ()

    @property
    def training_style(self) -> TrainingStyle:
        return TrainingStyle()

    def local_kernel(self, device: torch.device) -> str:
        """The name of the kernel that suits the system best."""
        return "hmc"

    @property
    def coverage_walkers(self) -> int:
        """How many walkers look for what a sampler has missed."""
        return 128

    def probes_per_root_draw(self, by_clusters: bool) -> float:
        """They leave this many probes, times the square root of the sampler's draws."""
        return 10

    def own_kernels(self, target: Target, device: torch.device) -> dict[str, Any]:
        """By name, each `Kernel` on the points themselves that the domain adds or does faster."""
        return {}

    @property
    def traceable(self) -> bool:
        """Whether `log_prob` is torch operations alone, and never waits for the device."""
        return True

    def check_state(self, samples: Any, state: str) -> None:  # noqa: B027
        """Raise Withheld if the domain knows of a part of the state that these samples lack."""

    def caveats(self) -> list[str]:
        """What a finished run should say of the assumptions that its checks cannot test."""
        return []

    def input_files(self) -> list[Path]:
        """The files that define the system. A run folder keeps copies."""
        return []

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """What was understood from the input, for a person to read."""


def mean_of(observable: str) -> Derived:
    return Derived(float, (observable,))
