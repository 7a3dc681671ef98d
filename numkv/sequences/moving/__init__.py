"""Changing which tokens a sequence holds: compaction and `drop`."""
