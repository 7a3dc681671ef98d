"""The commands of `python -m numkv`."""
