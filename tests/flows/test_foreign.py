"""Models from normflows, and flows fitted to samples."""

import math

import mdtraj
import normflows as nf
import pytest
import torch
from helpers import ROOT, assert_agrees, catalogue, free_field, starts

import fieldflow as ff

DENSITY = ff.Density(
    log_prob=lambda x: -(x[:, 0] - 1).square() / 2 - 2 * (x[:, 1] - x[:, 0].tanh()).square(), dim=2
)


def model_of(*layers, base=None):
    return nf.NormalizingFlow(base or nf.distributions.DiagGaussian(2), list(layers))


def coupling():
    return nf.flows.AffineCouplingBlock(nf.nets.MLP([1, 16, 2], init_zeros=True, dropout=0.2))


DESIGNS = {
    "real_nvp": lambda: model_of(coupling(), nf.flows.Permute(2, "swap"), coupling()),
    "spline": lambda: model_of(
        nf.flows.AutoregressiveRationalQuadraticSpline(2, 1, 8, tail_bound=8),
        nf.flows.LULinearPermute(2),
    ),
    "mixture_base": lambda: model_of(
        coupling(),
        nf.flows.ActNorm(2),
        base=nf.distributions.GaussianMixture(2, 2, [[0, 0], [1, 1]]),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("design", DESIGNS)
def test_a_model_trains_samples_and_is_stored(design, tmp_path):
    torch.manual_seed(0)
    model, before = DESIGNS[design](), torch.get_rng_state()
    ff.save_flow(ff.train(DENSITY, flow=model, steps=250, learning_rate=0.05), tmp_path / "flow")
    with pytest.raises(ff.InputError, match="none of its code"):
        ff.load_flow(tmp_path / "flow")
    flow = ff.load_flow(tmp_path / "flow", model=model)
    assert flow.record.ess > 0.8
    for sampler, options in (
        (ff.neural_is, {}),
        (ff.flow_mcmc, {"chains": 64}),
        (ff.neutra_mcmc, {"chains": 64}),
    ):
        samples = sampler(DENSITY, flow, draws=16_000, **options)
        assert_agrees(samples.estimate("log_z"), math.log(math.pi), within=0.01)
        assert_agrees(samples.estimate("x.0"), 1, within=0.03)
    assert torch.equal(before, torch.get_rng_state())


def test_an_untrained_model_of_images_samples_a_lattice():
    system = ff.Phi4(shape=(2, 2), convention="standard", m2=1, lam=0)
    model = model_of(nf.flows.Squeeze(), base=nf.distributions.DiagGaussian((4, 1, 1)))
    samples = ff.neural_is(system, model)
    assert_agrees(samples.estimate("log_z"), free_field((2, 2), 1)["log_z"], within=0.02)


class Doubling(nf.flows.Flow):
    def __init__(self, forward, inverse):
        super().__init__()
        self.claims = forward * math.log(4), inverse * math.log(4)

    def forward(self, z):
        return 2 * z, z.new_full((len(z),), self.claims[0])

    def inverse(self, x):
        return x / 2, x.new_full((len(x),), self.claims[1])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Doubling(-1, 1), "log-determinant is wrong"),
        (lambda: Doubling(1, 1), "do not cancel"),
        (lambda: nf.flows.Planar((2,)), "has no inverse"),
        (
            lambda: nf.flows.CircularCoupledRationalQuadraticSpline(2, 1, 8, [0], tail_bound=5.0),
            "in the tails",
        ),
    ],
)
def test_a_wrong_flow_is_refused_with_the_cause(layer, message):
    with pytest.raises(ff.InputError, match=message):
        ff.neural_is(DENSITY, model_of(layer()))


@pytest.mark.long
def test_fitting_to_stored_configurations():
    system = catalogue("lattice_8x8")
    stored = ff.local_mcmc(system, draws=8000, keep_configurations=True).configurations
    fitted = ff.fit(system, stored.numpy(), steps=100)
    assert ff.train(system, flow=fitted, steps=0).record.ess > 0.5
    with pytest.raises(ff.InputError, match=r"should end in \(8, 8\)"):
        ff.fit(system, stored.flatten(2))


@pytest.mark.parametrize("name", ["alanine_dipeptide", "proline_dipeptide"])
def test_positions_give_back_their_internal_coordinates(name):
    molecule = catalogue(name)
    points = starts(molecule, 64).double()
    moved = molecule.system.space.configurations(points).roll(1, 2) + 0.3
    back = molecule.system.space.points(moved)
    torch.testing.assert_close(
        molecule.system.space.configurations(back), molecule.system.space.configurations(points)
    )
    torch.testing.assert_close(molecule.log_prob(back), molecule.log_prob(points))


@pytest.mark.slow
def test_a_run_fits_a_trajectory_first(tmp_path):
    molecule = catalogue("alanine_dipeptide_vacuum")
    frames = molecule.system.space.configurations(starts(molecule, 64))
    topology = mdtraj.Topology.from_openmm(molecule.model.topology)
    mdtraj.Trajectory(frames.numpy(), topology).save(str(tmp_path / "md.dcd"))
    (config := tmp_path / "run.yaml").write_text(
        f"system: {ROOT}/systems/alanine_dipeptide_vacuum/system.yaml\n"
        "fit: {samples: md.dcd, steps: 20}\ntrain: {steps: 1}\n"
        "sample: {methods: neural_is, draws: 99}"
    )
    run = ff.load_run(ff.run(config, tmp_path / "run", quiet=True).folder)
    assert run.config.fit.samples.is_relative_to(tmp_path / "run/inputs")
    assert [row["step"] for row in run.metrics if "held_out_log_likelihood" in row][-1] == 20
