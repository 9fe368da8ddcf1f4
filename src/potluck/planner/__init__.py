"""Measuring a machine, and deciding where a model goes on it."""
