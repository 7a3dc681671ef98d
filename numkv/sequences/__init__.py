"""Caches that manage themselves: blocks, shared prefixes, steps, compression and files."""
