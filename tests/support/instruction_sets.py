"""Compiling another processor's kernels so that they run on this one."""

from numkv.cpu.compiler import target


def simulate(name, lanes):
    """Before any kernel's module is imported. Kernels for NEON then have nothing of this host in their IR."""
    target.INSTRUCTION_SET, target.LANES = name, lanes
    if name.startswith("NEON") and target.VECTOR_UNIT != "NEON":
        target.INSTRUCTIONS = set()
        from numkv.cpu.runtime import processor

        processor._ARCHITECTURE = "any"
