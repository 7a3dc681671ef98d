"""Prefixes on disk. docs/store.md defines the format; every version stays readable.

An *entry* is a file with one group's block, or one state. Its name follows from its prefix, so reading needs no index
and no lock. The *index* says what to evict, and whoever changes the folder holds its lock.
"""
