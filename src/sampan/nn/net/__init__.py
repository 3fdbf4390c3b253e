"""Networks that are described by data."""
