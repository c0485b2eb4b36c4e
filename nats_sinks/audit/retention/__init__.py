"""Rules, holds and erasure. Where it is unclear whether a record may go, it is kept."""
