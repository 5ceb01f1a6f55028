"""The layers of flows for lattice fields."""
