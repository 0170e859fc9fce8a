"""A model with its adapter and its temperature in the weights, and knowing such a model again."""
