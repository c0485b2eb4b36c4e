"""The daemon. `source.py` is the only code that decides to ACK."""
