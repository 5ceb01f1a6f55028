"""Properties that must hold for any input. The examples are the same on every run."""

import json

import pytest
import torch
from helpers import catalogue, random_flow, seeded
from hypothesis import given, settings
from hypothesis import strategies as st

import fieldflow as ff
from fieldflow import registry
from fieldflow.models.support import Support
from fieldflow.pipeline.config import Config, SampleConfig
from fieldflow.pipeline.loading import config_from

examples = settings(derandomize=True, database=None, deadline=None, max_examples=40)

KEYS = [*Config.model_fields, *SampleConfig.model_fields, "kind", "sites", "shape", "dim", "lambda"]
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-9, 10**12)
    | st.floats()
    | st.text(max_size=6)
    | st.sampled_from(list(registry.entries("kinds"))),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=5,
)
lattices = st.fixed_dictionaries(
    {
        "kind": st.just("phi4"),
        "shape": st.lists(st.integers(1, 7), min_size=1, max_size=3),
        "convention": st.sampled_from(["albergo", "standard"]),
        "m2": st.floats(-3, 3),
        "lambda": st.floats(0.5, 9),
        "h": st.just(0.0) | st.floats(-1, 1),
    }
)
seeds = st.integers(0, 2**31)


@pytest.mark.long
@settings(examples, max_examples=500)
@given(
    lattices, st.sampled_from(["", "system", "sample", "train"]), st.sampled_from(KEYS), anything
)
def test_a_config_is_refused_by_name_or_loads_back_as_itself(
    tmp_path_factory, system, section, key, value
):
    path = tmp_path_factory.getbasetemp() / "config.yaml"
    content = {"system": system, "sample": {}, "train": {}}
    content.get(section, content)[key] = value
    try:
        config = config_from(content, path)
    except ff.InputError as error:
        assert str(path.parent) in str(error) or "cannot be read" in str(error)
    else:
        path.write_text(json.dumps(config.resolved(), ensure_ascii=False), encoding="utf-8")
        assert ff.load_config(path).resolved() == config.resolved()


@pytest.mark.long
@examples
@given(lattices, seeds)
def test_any_lattices_flow_inverts_and_knows_its_density(block, seed):
    flow = random_flow(ff.Phi4(**block), spread=0.1, seed=seed)
    latent = flow.base.sample(4, seeded(seed))
    points, log_q = flow(latent)
    torch.testing.assert_close(flow.bijection.inverse(points)[0], latent, atol=1e-6, rtol=0)
    torch.testing.assert_close(flow.log_prob(points), log_q, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["alanine_dipeptide", "proline_dipeptide"])
@examples
@given(seeds, st.floats(-50, 50))
def test_internal_coordinates_ignore_rigid_motion(name, seed, shift):
    molecule = catalogue(name)
    latent = torch.randn(4, molecule.dim, generator=seeded(seed), dtype=torch.float64)
    points = molecule.system.kernels.preconditioner()(latent)[0]
    skew = torch.randn(3, 3, generator=seeded(seed), dtype=torch.float64)
    moved = molecule.system.space.configurations(points) @ torch.matrix_exp(skew - skew.T) + shift
    torch.testing.assert_close(
        molecule.log_prob(molecule.system.space.points(moved)), molecule.log_prob(points)
    )


@examples
@given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.booleans())
def test_a_flat_density_keeps_the_length_of_its_interval(low, length, periodic):
    support = Support((1,), {0: (low, low + length)}, [0] * periodic)
    points = torch.linspace(-40, 40, 8001, dtype=torch.float64)[:, None]
    inside, term = support(points)
    assert torch.trapezoid(term.exp(), dx=0.01).item() == pytest.approx(length, rel=1e-6)
    assert inside.min() >= low and inside.max() <= low + length + 1e-9
