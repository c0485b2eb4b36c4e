"""Publishes stored messages, or excluded ones from the DLQ, into NATS again."""
