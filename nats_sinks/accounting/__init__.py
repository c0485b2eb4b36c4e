"""Says whether each sequence of a stream is stored, lost or was never ours. The daemon and `coverage` share it."""
