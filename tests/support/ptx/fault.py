class Fault(Exception):
    """A kernel did something that is undefined on a GPU, or that the interpreter does not know."""
