"""Witnesses and timestamp authorities: asking them, and finding and checking what they have signed."""
