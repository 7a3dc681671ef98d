"""How Python functions become PTX, and the instructions that they can name."""
