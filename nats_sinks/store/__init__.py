"""The contracts of sinks and stores, and the logic that all stores share."""
