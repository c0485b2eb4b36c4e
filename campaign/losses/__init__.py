"""Streams that really lose messages, and a checker that knows which."""
