"""`PagedCache` and `Batch`: values that are checked once, and used by every layer."""
