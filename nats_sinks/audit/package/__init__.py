"""Evidence packages: one zip with records, their proofs and a signed manifest."""
