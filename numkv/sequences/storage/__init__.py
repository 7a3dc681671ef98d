"""The pool's bytes, and moving tokens in and out of them. Nothing here knows who holds a block."""
