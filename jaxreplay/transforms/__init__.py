"""Stateless transforms."""
