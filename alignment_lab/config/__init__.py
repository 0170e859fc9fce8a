"""Recipes, overrides and sweeps, as checked data. Importing this loads no model library."""
