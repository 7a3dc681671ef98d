"""What a model keeps between steps: its kinds of layer, reading them from its configuration, and planning its cache."""
