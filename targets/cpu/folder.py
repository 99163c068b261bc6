"""The files of a bundle's `cpu` folder, by their names in the bundle."""

NAME = "cpu"
TABLE = "cpu/calls.json"
WEIGHTS = "cpu/weights.pack"
