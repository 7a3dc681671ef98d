"""Checks of a call's arguments. Each gives a private value, or raises a typed error."""
