"""Block numbers and who holds them. Nothing here has arrays."""
