"""The size of a model's cache: reading its configuration, and planning for a memory budget."""
