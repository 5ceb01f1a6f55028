"""Users' own densities."""

import json
import math

import numpy as np
import pytest
import torch
from helpers import assert_agrees
from scipy.special import i0, i1

import fieldflow as ff

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def solved(system, sampler=ff.neural_is, steps=100, **options):
    return sampler(system, ff.train(system, steps=steps, device="cpu"), draws=32_000, **options)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [ff.neural_is, ff.flow_mcmc, ff.neutra_mcmc])
def test_far_from_the_origin_and_badly_scaled(sampler):
    centre = torch.tensor([1e4, -3e5, 7.0, 0.0], dtype=torch.float64)
    scale = torch.tensor([1e-3, 1e3, 1.0, 1e-6], dtype=torch.float64)

    def log_prob(x):
        u = (x - centre) / scale
        u = torch.cat([u[:, :1], (u[:, 1:2] - 0.99 * u[:, :1]) / 0.1, u[:, 2:]], 1)
        return -(1 + u.square()).sqrt()[:, 2] - u[:, [0, 1, 3]].square().sum(1) / 2

    samples = solved(ff.Density(log_prob=log_prob, dim=4), sampler, steps=40)
    exact = 3 * LOG_ROOT_TWO_PI + math.log(1e-7 * 2 * 0.6019072302)  # K_1(1)
    assert_agrees(samples.estimate("log_z"), exact, within=0.01)
    for index in range(4):
        assert_agrees(samples.estimate(f"x.{index}"), centre[index], within=0.05 * scale[index])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [ff.neural_is, ff.flow_mcmc])
def test_distant_modes_of_unlike_widths_are_found(sampler):
    centres, widths = torch.tensor([[-40.0, 5, 0], [25, 30, -8], [3, -60, 2]]), [0.2, 1.0, 3.0]
    parts = torch.distributions.Normal(centres, torch.tensor(widths)[:, None])
    mixture = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(torch.tensor([0.6, 0.39, 0.01])),
        torch.distributions.Independent(parts, 1),
    )
    states = {"left": lambda x: x[:, 0] < -20, "low": lambda x: x[:, 1] < -30}
    samples = solved(ff.Density(log_prob=mixture.log_prob, dim=3, states=states), sampler)
    assert_agrees(samples.estimate("log_z"), 0, within=0.01)
    assert_agrees(samples.estimate("delta_f.low"), math.log(60), within=0.1)


@pytest.mark.long
def test_chains_that_cannot_leave_their_modes_are_withheld():
    system = ff.Density(log_prob=lambda x: -2 * (x.abs() - 9).square().sum(1), dim=1)
    assert "disagree" in ff.local_mcmc(system, draws=3200).estimate("x.0").reason


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [ff.neural_is, ff.flow_mcmc])
def test_bounds_and_a_periodic_coordinate_whose_mode_is_on_the_seam(sampler):
    def log_prob(x):
        gamma, beta, angle, negative = x.T
        return gamma.log() - gamma + 2 * beta.log() - 2 * torch.deg2rad(angle).cos() + negative

    system = ff.Density(
        log_prob=log_prob,
        dim=4,
        bounds=[(0, math.inf), (0, 1), (-180, 180), (None, 1)],
        periodic=[2],
        observables={"cos": lambda x: np.cos(np.radians(np.asarray(x[:, 2])))},
    )
    samples = solved(system, sampler, steps=300)
    assert_agrees(samples.estimate("log_z"), math.log(120 * i0(2)) + 1, within=0.01)
    for name, exact in {"x.0": 2, "x.1": 0.75, "cos": -i1(2) / i0(2), "x.3": 0}.items():
        assert_agrees(samples.estimate(name), exact, within=0.02)


@pytest.mark.long
def test_a_narrow_mode_on_a_seam_is_found_on_both_sides():
    def log_prob(x):
        narrow = 400 * (x[:, 0].cos() - 1) - 200 * (x[:, 1:] - 2).square().sum(1) + 25
        return torch.logaddexp(narrow, -x[:, 1:].square().sum(1) / 2)

    bounds = [(0, 2 * math.pi), *[(None, None)] * 7]
    system = ff.Density(
        log_prob=log_prob, dim=8, bounds=bounds, periodic=[0], starting_points=[0] + [2] * 7
    )
    narrow = system.survey.modes.peaks[system.survey.modes.peaks[:, 1] > 1, 0]
    assert sorted(narrow.div(math.pi).round().tolist()) == [-1, 1]


@pytest.mark.long
@pytest.mark.parametrize("sampler", ["local_mcmc", "neutra_mcmc"])
def test_each_local_chain_sees_both_sides_of_a_seam(sampler):
    """The mode is cut in two, and the halves lie a turn apart. Its sine has a mean of zero."""
    system = ff.Density(
        log_prob=lambda x: 400 * x[:, 0].cos(),
        dim=1,
        bounds=(0, 2 * math.pi),
        periodic=[0],
        observables={"sine": lambda x: x[:, 0].sin()},
    )
    flow = [ff.train(system, steps=30)] if sampler == "neutra_mcmc" else []
    chains = getattr(ff, sampler)(system, *flow, draws=16_000, chains=16, kernel="mala")
    assert_agrees(chains.estimate("sine"), 0, within=0.001)
    # A chain that kept to one half would have a mean of about 0.01, with either sign.
    assert abs(chains.series["sine"].mean(1)).max() < 0.008


@pytest.mark.slow
def test_a_numpy_function_works_with_no_gradient():
    system = ff.Density(log_prob=lambda x: -np.abs(x - 50).sum(axis=1) / 3, dim=3)
    flow = ff.train(system, steps=200)
    for sampler in (ff.neural_is, ff.flow_mcmc, ff.neutra_mcmc, ff.annealed):
        samples = sampler(system, flow, draws=32_000)
        assert_agrees(samples.estimate("log_z"), 3 * math.log(6), within=0.02)
        assert_agrees(samples.estimate("x.2"), 50, within=0.2)
    with pytest.raises(ff.InputError, match="needs a gradient"):
        ff.neutra_mcmc(system, flow, kernel="hmc")


@pytest.mark.slow
def test_a_function_with_float32_constants_and_strict_checks():
    matrix = torch.tensor([[1.0, 0.5], [0.0, 2.0]])

    def log_prob(x):  # Normal raises where exp(x) underflows, as it does far out in the search
        x = x @ matrix
        return (
            torch.distributions.Normal(0, (x[:, 0] / 4).exp()).log_prob(x[:, 1]) - x[:, 0] ** 2 / 2
        )

    samples = solved(ff.Density(log_prob=log_prob, dim=2))
    assert_agrees(samples.estimate("log_z"), LOG_ROOT_TWO_PI - math.log(2), within=0.01)


@pytest.mark.long
def test_the_latent_space_of_a_generator():
    generator, discriminator = torch.nn.Linear(2, 5), torch.nn.Linear(5, 1)
    with torch.no_grad():
        tilt = (discriminator.weight @ generator.weight)[0]
        offset = discriminator(generator(torch.zeros(2))).item()
    system = ff.Density(generator=generator, discriminator=discriminator, dim=2)
    samples = solved(system, steps=10)
    assert_agrees(samples.estimate("log_z"), offset + tilt.square().sum().item() / 2, within=0.01)
    assert_agrees(samples.estimate("x.0"), tilt[0].item(), within=0.01)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("-(x**2).sum()", r"model.py:log_prob\): gave float64 of shape \(\)"),
        ("-(x**2).sum(1, keepdim=True)", "one real number for each point"),
        ("-(x[0]**2 + x[1]**2)", "one real number for each point"),
        ("-((x - x.mean(0))**2).sum(1)", "depends on the others"),
        ("-5000 - (x**2).sum(1) - 0.5 * (x**2).sum()", "depends on the others"),
        ("undefined(x)", r"NameError at .*model.py, line 3"),
        ("numpy.sum(numpy.exp(x), axes=1)", r"TypeError at .*model.py, line 3.*axes"),
        ("x[:, 0].log() - (x**2).sum(1)", r"gave nan at \[.*give bounds"),
        ("x.sum(1) * torch.nan", "not finite at any"),
        ("x.sum(1)", "cannot be normalised"),
        ("-x[:, 0] ** 2", "cannot be normalised"),
        ("x.sum(1", "SyntaxError"),
    ],
)
def test_a_faulty_function_is_pointed_at(body, message, tmp_path):
    (tmp_path / "model.py").write_text(
        f"import numpy, torch\ndef log_prob(x):\n    return {body}\n"
    )
    (config := tmp_path / "run.yaml").write_text(
        "system: {kind: python, log_prob: 'model.py:log_prob', dim: 2}\ntrain: {steps: 5}"
    )
    with pytest.raises(ff.InputError, match=message):
        ff.run(config, tmp_path / "run", quiet=True)


@pytest.mark.long
def test_a_run_keeps_the_users_code_and_reading_it_runs_none(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "my_widths.py").write_text("WIDTH = 2.0\n")
    (source / "model.py").write_text(
        "import normflows as nf\nfrom my_widths import WIDTH\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "log_prob = lambda x: -(x / WIDTH).square().sum(1) / 2\n"
        "radius = lambda x: x.square().sum(1)\n"
        "flow = lambda: nf.NormalizingFlow(nf.distributions.DiagGaussian(2), [])\n"
    )
    (source / "run.yaml").write_text(
        "system: {kind: python, log_prob: 'model.py:log_prob', dim: 2, flow: 'model.py:flow',\n"
        "  observables: {r2: 'model.py:radius'}, starting_points: [[0, 1]]}\n"
        "train: {steps: 200, learning_rate: 0.1}\n"
        "sample: {draws: 4000, methods: [neural_is, hybrid]}"
    )
    out = ff.run(source / "run.yaml", tmp_path / "run", quiet=True).folder.rename(tmp_path / "out")
    source.rename(tmp_path / "gone")
    (tmp_path / "ran").unlink()
    assert_agrees(ff.load_run(out).samples["hybrid"].estimate("r2"), 8, within=0.2)
    assert "Use neural_is" in ff.write_report(out).read_text()
    assert not (tmp_path / "ran").exists()

    ff.resume(out, ["sample.draws=8000"], quiet=True)
    assert (out / "inputs/my_widths.py").exists()
    answer = json.loads((out / "results.json").read_text())["estimates"]["log_z"]
    assert_agrees(ff.Estimate(answer["value"], answer["error"]), math.log(8 * math.pi), within=0.01)


def test_periodic_coordinates_are_named_as_angles():
    bounds = [(0, 1), (-180, 180), (None, None)]
    system = ff.Density(log_prob=lambda x: -x[:, 2].square(), dim=3, bounds=bounds, periodic=[1])
    assert system.system.observables.angles == {"x.1": (-180, 180)}
