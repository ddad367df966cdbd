"""Typed settings, recipes and search spaces. Nothing here imports torch, so a mistake is reported at once.

Start with `config.py`, which declares every setting of a run.

- `families.py` has the `model` section of each family, and the table in which a built-in family is registered.
- `recipe.py` turns a recipe and `key=value` overrides into a `Config`.
- `space.py` reads the search space of a sweep.
- `sampling.py` has the settings of generation.
- `section.py` has the base class, the value types and the error messages.
"""
