"""Scalar fields on a chain or a lattice: phi^4 with any number of components, and users' own."""

from fieldflow.registry import Domain

DOMAIN = Domain(
    kinds={"phi4_chain": ".chain:Phi4Chain", "phi4": ".phi4:Phi4", "lattice": ".custom:Lattice"},
    layers={
        "band": ".layers.band:Band",
        "basis": ".layers.basis:Basis",
        "checkerboard_coupling": ".layers.coupling:CheckerboardCoupling",
        "coupled_band": ".layers.band:CoupledBand",
        "dense_coupling": ".layers.coupling:DenseCoupling",
        "profile": ".layers.spectrum:Profile",
        "quartic_tails": ".layers.tails:QuarticTails",
        "radial_mode": ".layers.zero_mode:RadialMode",
        "spread": ".layers.spectrum:Spread",
        "vector_spread": ".layers.spectrum:VectorSpread",
        "walls": ".layers.walls:Walls",
        "zero_mode": ".layers.zero_mode:ZeroMode",
    },
    sections={"effective_potential": ".potential:EffectivePotential"},
    files=".products:write_curves",
    reweighting=".reweighting:REWEIGHTING",
    pictures=".pictures:pictures",
    scans=".analysis:analyse",
    libraries=("numba",),
)
