"""What auditors ask of a store, and what may be erased from it. Written once, for every kind of store."""
