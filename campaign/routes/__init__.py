"""Faults while the routes change: `python -m campaign routes`."""
