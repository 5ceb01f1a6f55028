"""Users' own densities, and the targets of Grenioux et al. 2023."""
