"""A sequence as a file."""
