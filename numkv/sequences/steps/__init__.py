"""An open step: writing and attending, layer by layer."""
