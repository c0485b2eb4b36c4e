"""The cold tier: sealed segments and artifacts in a bucket, under object lock."""
