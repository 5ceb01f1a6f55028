"""U(1) gauge theory in two dimensions."""

from fieldflow.registry import Domain

DOMAIN = Domain(
    kinds={"u1": ".u1:U1"},
    layers={"links": ".layers:Links", "plaquettes": ".layers:Plaquettes"},
    files=".charges:write_distributions",
    reweighting="fieldflow.lattice.reweighting:REWEIGHTING",
    pictures=".pictures:pictures",
    scans="fieldflow.lattice.analysis:analyse",
)
