"""Servers that hold the parameters and apply the optimizer, for workers that send gradients."""
