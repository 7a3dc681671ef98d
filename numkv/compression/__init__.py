"""Policies, which choose the tokens that a sequence keeps."""
