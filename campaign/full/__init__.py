"""Faults with every feature on: `python -m campaign full`."""
