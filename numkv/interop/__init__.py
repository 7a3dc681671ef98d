"""Other libraries' arrays in, one kind of view out."""
