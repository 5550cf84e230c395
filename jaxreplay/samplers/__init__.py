"""Choices of position. A sampler sees rings and priorities, never data."""
