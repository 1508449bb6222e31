"""Fitting a recipe: feature chains, voters, ensembles, and the adaptation of a saved model."""
