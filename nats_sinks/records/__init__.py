"""The data that moves through the product: deliveries, records, and batches of encoded records."""
