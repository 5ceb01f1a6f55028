"""A sampler as users see it: its options in a config, and its function in Python."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fieldflow.core.flow import Flow
from fieldflow.core.job import listing_options
from fieldflow.core.options import Compile, Draws, NonNegative, Section
from fieldflow.core.setup import Setup, directly
from fieldflow.core.system import Definition
from fieldflow.estimation.observables import Observable
from fieldflow.estimation.samples import Samples
from fieldflow.flows.foreign import AnyFlow
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.sampler import Sampler, setup_for


class Method(Section):
    """A sampler. Its fields are its options, and its docstring is that of its function."""

    name: ClassVar[str]
    gives: ClassVar[type[Samples]]
    needs_flow: ClassVar[bool] = True
    takes_flow: ClassVar[bool] = True
    """Whether it uses a flow where there is one."""
    is_local: ClassVar[bool] = False
    """Whether it takes local steps alone, and so seldom crosses a barrier."""

    @abstractmethod
    def job(self, setup: Setup, request: Request, flow: Flow) -> Sampler: ...

    def check(self, setup: Setup, draws: int) -> None:
        """Refuse options that this system or machine cannot follow."""

    def sample(self, setup: Setup, request: Request, flow: Any, progress: bool) -> Any:
        self.check(setup, request.draws)
        directly(progress)(self.name, setup, lambda setup: self.job(setup, request, flow))
        return self.gives(setup.system, request.chunks)


def function_of(method: type[Method]) -> Callable[..., Any]:
    """The function by which users run a sampler that needs a flow."""

    def sample(
        system: Definition,
        flow: AnyFlow,
        *,
        draws: Draws = 100_000,
        seed: NonNegative = 0,
        observables: Mapping[str, Observable] | None = None,
        keep_configurations: bool = False,
        compile: Compile = "auto",
        progress: bool = False,
        **options: Any,
    ) -> Any:
        chosen = method(**options)
        setup, flow = setup_for(system, flow, seed, compile)
        request = Request.in_memory(system.dim, draws, observables, keep_configurations)
        return chosen.sample(setup, request, flow, progress)

    return published(sample, method)


def published(function: Callable[..., Any], method: type[Method]) -> Callable[..., Any]:
    """An entry point with the method's name, docstring and options."""
    function.__name__ = function.__qualname__ = method.name
    function.__module__, function.__doc__ = method.__module__, method.__doc__
    return listing_options(function, method)
