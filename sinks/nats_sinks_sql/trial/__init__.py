"""`nats-sink test-database`: a store in scratch tables, put through all that a real one does."""
