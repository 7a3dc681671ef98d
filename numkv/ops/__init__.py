"""The public functions: each checks all of its arguments, then hands them to a back end."""
