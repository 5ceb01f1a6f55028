"""Reweighting, enthalpies and entropies of molecules, against quadrature on four beads."""

import copy
import csv
import math
from dataclasses import replace

import exact_cases
import numpy as np
import openmm
import pytest
from exact_cases import ANGLE, BOND, STATES, TORSION_TERMS
from helpers import ROOT, assert_agrees, slow
from scipy.integrate import quad

import fieldflow as ff
from fieldflow.estimation.pooled import pool
from fieldflow.molecule.definition import GAS_CONSTANT
from fieldflow.molecule.identity import require_same_molecule
from fieldflow.molecule.thermodynamics import write_temperatures

BEADS = exact_cases.four_beads().system
EXTRA_TERM = (2, 1.0, 2.0)  # n, phase, k
OFFSET = -1e6  # kJ/mol


class Exact:
    """The beads' integrals at a temperature, with more torsion terms or a stiffer bond."""

    def __init__(self, temperature=300, terms=(), stiffness=BOND[1]):
        self.kt, self.terms = GAS_CONSTANT * temperature, [*TORSION_TERMS, *terms]
        bond = self.integral(lambda r: stiffness * (r - BOND[0]) ** 2 / 2, np.square, 0.1, 0.2)
        angle = self.integral(lambda a: ANGLE[1] * (a - ANGLE[0]) ** 2 / 2, np.sin, 1, 3)
        self.log_z = math.log(8 * math.pi**2 * bond**3 * angle**2 * self.weight((0, 360)))

    def integral(self, energy, factor, *ends):
        return quad(lambda q: factor(q) * np.exp(-energy(q) / self.kt), *ends, epsabs=0)[0]

    def torsion(self, theta):
        return sum(k * (1 + np.cos(n * theta - phase)) for n, phase, k in self.terms)

    def weight(self, interval, factor=np.ones_like):
        return self.integral(self.torsion, factor, *np.radians(interval))

    def population(self, interval):
        return self.weight(interval) / self.weight((0, 360))

    def differences(self, interval):
        """F and H in kJ/mol, less those of the first state."""
        own, first = (
            (-self.kt * math.log(self.weight(i)), self.weight(i, self.torsion) / self.weight(i))
            for i in (interval, STATES["low"])
        )
        return np.subtract(own, first)


def altered(terms=(), stiffness=BOND[1], **options):
    """It starts in another well, so its internal coordinates have another reference."""
    system = copy.deepcopy(BEADS.model.system)
    bonds, _, torsions = system.getForces()
    for index in range(3):
        bonds.setBondParameters(index, index, index + 1, BOND[0], stiffness)
    for term in terms:
        torsions.addTorsion(0, 1, 2, 3, *term)
    positions = [[0, 0.14, 0], [0.05, 0, 0], [0.2, 0, 0], [0.25, 0.07, 0.12]]
    topology = BEADS.model.topology
    return ff.Molecule.from_openmm(system, topology, positions, **{"temperature": 300} | options)


class StandIn:
    """An opaque potential with a huge offset, in a PythonForce as OpenMM-ML makes it."""

    def __init__(self, molecule, extra=lambda positions: 0.0):
        self.context = openmm.Context(
            molecule.model.system,
            openmm.VerletIntegrator(0.001),
            openmm.Platform.getPlatformByName("Reference"),
        )
        self.extra, self.calls, self.system = extra, 0, openmm.System()
        for _ in range(4):
            self.system.addParticle(12.0)
        self.system.addForce(openmm.PythonForce(lambda state: self.compute(state)))

    def compute(self, state):
        self.calls += 1
        self.context.setPositions(positions := state.getPositions(asNumpy=True))
        energy = self.context.getState(energy=True).getPotentialEnergy()._value
        return OFFSET + energy + self.extra(positions._value), np.zeros((4, 3))


@pytest.fixture(scope="module")
def flow(device):
    return ff.train(BEADS, steps=150, device=device)


@pytest.fixture(scope="module")
def draws(flow):
    return ff.neural_is(BEADS, flow, draws=40_000, keep_configurations=True)


@pytest.fixture(scope="module")
def chains(flow):
    return ff.flow_mcmc(BEADS, flow, draws=40_000, keep_configurations=True)


@pytest.fixture(params=["draws", slow("chains")])
def samples(request):
    return request.getfixturevalue(request.param)


def between(low, high):
    return lambda recorded: (recorded["torsion_2_3"] - low) % 360 < high - low


def assert_thermodynamics(samples, exact, state, interval, within):
    free_energy, enthalpy = exact.differences(interval)
    values = {"delta_f": free_energy, "delta_h": enthalpy, "t_delta_s": enthalpy - free_energy}
    for name, value in values.items():
        assert_agrees(samples.estimate(f"{name}_kj_mol.{state}"), value, within=within)
        assert_agrees(samples.estimate(f"{name}_kcal_mol.{state}"), value / 4.184, within=within)


@pytest.mark.long
def test_another_temperature_needs_no_configurations(flow):
    samples, exact = ff.neural_is(BEADS, flow, draws=40_000), Exact(360)
    hot = ff.reweight(samples, temperature=360)
    assert hot.draws == samples.draws
    assert_agrees(hot.estimate("log_z"), exact.log_z, within=0.01)
    assert_thermodynamics(hot, exact, "high", STATES["high"], within=0.3)
    change = ff.free_energy_difference(samples, temperature=360)
    assert_agrees(change, Exact().log_z - exact.log_z, within=0.005)
    with pytest.raises(ff.InputError, match="no configurations"):
        ff.reweight(samples, altered([EXTRA_TERM]))


@pytest.mark.long
def test_another_force_field_at_another_temperature(samples):
    change = {"terms": [EXTRA_TERM], "stiffness": 2.4e5}
    moved, exact = ff.reweight(samples, altered(**change, temperature=320)), Exact(320, **change)
    assert_agrees(moved.estimate("log_z"), exact.log_z, within=0.01)
    assert_agrees(moved.free_energy_change(), Exact().log_z - exact.log_z, within=0.006)
    assert_thermodynamics(moved, exact, "high", STATES["high"], within=0.7)
    # From reweighted samples, a difference starts at their system, and not at that of the draws.
    cooled = ff.free_energy_difference(moved, temperature=290)
    assert_agrees(cooled, exact.log_z - Exact(290, **change).log_z, within=0.005)


def test_enthalpy_and_entropy_of_named_and_added_states(samples):
    assert_thermodynamics(samples, Exact(), "high", STATES["high"], within=0.7)
    added = samples.with_states(flank=between(190, 240))
    assert_thermodynamics(added, Exact(), "flank", (190, 240), within=0.15)
    with pytest.raises(ff.InputError, match="no state 'other'"):
        added.estimate("delta_h_kj_mol.other")


@pytest.mark.slow
def test_enthalpies_from_pooled_samples_and_from_ladders(draws, chains):
    ladders = ff.tempering(BEADS, draws=6400, chains=8)
    added = [own.with_states(flank=between(190, 240)) for own in (draws, chains, ladders)]
    for samples in (pool(*added[:2]), added[2]):
        assert_thermodynamics(samples, Exact(), "flank", (190, 240), within=0.3)
    hot = ff.reweight(added[2], temperature=330).estimate("population.flank")
    assert_agrees(hot, Exact(330).population((190, 240)), within=0.02)


def test_the_errors_of_enthalpy_and_entropy_match_their_scatter(draws):
    """Disjoint parts of the draws are independent repeats."""
    free_energy, enthalpy = Exact().differences((190, 240))
    (whole,), deviations = draws.kept.chunks[:1], []
    notes = {key: whole[key] for key in whole if key.startswith("notes/")}
    per_draw = [key for key in whole if key.startswith(("series/", "log_weight"))]
    joined = {key: np.concatenate([chunk[key] for chunk in draws.chunks], 1) for key in per_draw}
    for part in range(50):
        chunk = notes | {key: values[:, part::50] for key, values in joined.items()}
        own = replace(draws, chunks=[chunk]).with_states(flank=between(190, 240))
        found = [own.estimate(f"{name}_kj_mol.flank") for name in ("delta_h", "t_delta_s")]
        deviations.append(
            list(map(ff.Estimate.deviation, found, (enthalpy, enthalpy - free_energy)))
        )
    assert np.std(deviations, 0) == pytest.approx(1, abs=3 / math.sqrt(100))


@pytest.mark.long
def test_poor_overlap_is_withheld_but_two_runs_bridge_it(draws, device):
    assert "overlap is poor" in ff.reweight(draws, temperature=1500).estimate("energy").reason
    soft = altered(stiffness=4e4)
    assert "overlap is poor" in ff.free_energy_difference(draws, soft).reason
    theirs = ff.neural_is(soft, ff.train(soft, steps=40, device=device), draws=20_000, seed=1)
    exact = Exact().log_z - Exact(stiffness=4e4).log_z
    assert_agrees(ff.free_energy_difference(draws, theirs), exact, within=0.02)


@pytest.mark.long
def test_a_part_that_the_draws_miss_is_judged_by_its_new_weight(draws):
    """The flow is made to lack long bonds. They are rare, until the new potential favours them."""
    lengths, shares, chunks = draws.coverage.probes["series/bond"], draws.coverage.shares, []
    longest = np.quantile(lengths, 0.99, weights=shares, method="inverted_cdf")
    for chunk in map(dict, draws.chunks):
        for table, shift in (("", -np.inf), ("probes/", 20.0)):
            if (key := f"{table}log_weight") in chunk:
                is_long = chunk[f"{table}series/bond"] > longest
                chunk[key] = chunk[key] + np.where(is_long, shift, 0.0)
        chunks.append(chunk)
    lacking = replace(draws, chunks=chunks)
    assert lacking.fault is None
    for gain, causes in ((0.0, [None]), (7.0, ["missed_part", "lost_mode"])):
        model = StandIn(BEADS, lambda x, gain=gain: -gain * (math.dist(x[0], x[1]) > longest))
        failure = ff.reweight(lacking, model.system, configurations=2000).failure
        assert (failure and failure.cause) in causes


@pytest.mark.long
def test_a_stand_in_for_a_machine_learned_potential(samples):
    model, exact = StandIn(altered([EXTRA_TERM])), Exact(terms=[EXTRA_TERM])
    moved = ff.reweight(samples, system=model.system, configurations=6000)
    assert moved.draws == 6000 < (calls := model.calls) < 6200
    change = Exact().log_z - exact.log_z + OFFSET / exact.kt
    assert_agrees(moved.free_energy_change(), change, within=0.01)
    assert_agrees(moved.estimate("population.low"), exact.population(STATES["low"]), within=0.01)

    added = moved.with_states(flank=between(190, 240))
    assert_thermodynamics(added, exact, "flank", (190, 240), within=0.4)
    hot = ff.reweight(added, temperature=330).measure(x=lambda positions: positions[:, 3, 0])
    assert_thermodynamics(hot, Exact(330, [EXTRA_TERM]), "flank", (190, 240), within=0.5)
    assert model.calls == calls


@pytest.mark.long
def test_a_system_that_cannot_be_used_gives_the_reason(draws):
    def outcome(model):
        return ff.reweight(draws, model.system, configurations=1000)

    assert "overlap is poor" in outcome(StandIn(altered(stiffness=2e7))).fault
    broken = StandIn(BEADS, lambda x: math.nan if math.dist(x[0], x[1]) > 0.157 else 0.0)
    assert outcome(broken).failure.cause == "arithmetic"
    with pytest.raises(ff.InputError, match="moved or turned"):
        outcome(StandIn(BEADS, lambda x: 100 * x[0, 0]))
    (larger := StandIn(BEADS)).system.addParticle(1.0)
    with pytest.raises(ff.InputError, match="5 particles"):
        outcome(larger)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "give the system"),
        ({"implicit_solvent": "obc2"}, "made from OpenMM objects"),
        ({"states": {"all": {"torsion_2_3": (0, 360)}}}, "keeps those of the samples"),
        ({"system": ff.Phi4Chain(sites=4)}, "to a Molecule or an OpenMM System"),
        ({"temperature": 310, "configurations": 0}, "whole number"),
    ],
)
def test_changes_that_make_no_sense_are_refused(draws, changes, message):
    with pytest.raises(ff.InputError, match=message):
        ff.reweight(draws, **changes)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"smiles": "CCO"}, {"smiles": "OCC"}, "order of their atoms"),
        ({"smiles": "F[C@H](Cl)Br"}, {"smiles": "F[C@@H](Cl)Br"}, "different stereoisomers"),
        ({"smiles": "F/C=C/F"}, {"smiles": r"F/C=C\F"}, "different stereoisomers"),
        (
            {"smiles": "O=CNC", "free_amides": False},
            {"smiles": "O=CNC", "free_amides": True},
            "same free_amides",
        ),
    ],
)
def test_other_molecules_are_refused(first, second, message):
    with pytest.raises(ff.InputError, match=message):
        require_same_molecule(*(ff.Molecule(temperature=300, **own) for own in (first, second)))


def test_like_atoms_may_be_labelled_either_way():
    amide = ff.Molecule(smiles="CC(N)=O", temperature=300, free_amides=False)
    model = amide.model
    swapped = model.positions[[0, 1, 2, 3, 5, 4, 6, 8, 7]]
    other = ff.Molecule.from_openmm(
        model.system, model.topology, swapped, temperature=300, free_amides=False
    )
    assert (amide.mechanics.stereo.reference != other.mechanics.stereo.reference).sum() == 2
    require_same_molecule(amide, other)


@pytest.mark.long
def test_the_table_of_temperatures(draws, chains, tmp_path):
    rules = {f"slice_{n}": between(150 + 10 * n, 160 + 10 * n) for n in range(6)}
    rules = {"never": lambda recorded: recorded["bond"] > 1} | rules | {"last": between(0, 90)}
    both = {"flow_mcmc": chains.with_states(**rules), "neural_is": draws.with_states(**rules)}
    write_temperatures(tmp_path, both)
    rows = list(csv.DictReader((tmp_path / "temperatures.csv").read_text().splitlines()))
    assert len(rows) == 7 * 10
    intervals = STATES | {f"slice_{n}": (150 + 10 * n, 160 + 10 * n) for n in range(6)}
    for row in rows:
        assert row["method"] == "neural_is"
        if row["state"] == "never":
            assert row["population"] == row["error"] == ""
        else:
            exact = Exact(float(row["temperature_k"])).population(intervals[row["state"]])
            found = ff.Estimate(float(row["population"]), float(row["error"]))
            assert_agrees(found, exact, within=0.005)

    write_temperatures(tmp_path, {"neural_is": replace(draws, inherited_failure=Exception("bad"))})
    assert not (tmp_path / "temperatures.csv").exists()


@pytest.mark.slow
def test_a_stored_run_gives_enthalpies_and_another_solvent(tmp_path):
    changes = [
        "train.steps=400",
        "sample={methods: neural_is, draws: 40000}",
        "estimates=[delta_h_kj_mol.alpha_l, t_delta_s_kj_mol.alpha_l]",
    ]
    found = ff.run(ROOT / "configs/alanine_dipeptide.yaml", tmp_path, changes, quiet=True).estimates
    samples = ff.load_run(tmp_path).samples["neural_is"]
    assert samples.estimate("delta_h_kj_mol.alpha_l") == found["delta_h_kj_mol.alpha_l"]
    # By van 't Hoff, the enthalpy is the slope of F / T in 1 / T.
    cold, hot = (ff.reweight(samples, temperature=t).delta_f("alpha_l").value for t in (299, 301))
    slope = GAS_CONSTANT * (cold - hot) / (1 / 299 - 1 / 301)
    assert found["delta_h_kj_mol.alpha_l"].value == pytest.approx(slope, abs=0.01)

    other = samples.system.definition.model_copy(
        update={"force_field": ["amber96.xml", "implicit/obc2.xml"]}
    )
    theirs = ff.neural_is(other, ff.train(other, steps=400, seed=1), draws=40_000, seed=1)
    direct = ff.free_energy_difference(samples, theirs)
    assert_agrees(
        ff.free_energy_difference(samples, other), direct.value, direct.error, within=0.01
    )
    assert direct.error < 0.02
