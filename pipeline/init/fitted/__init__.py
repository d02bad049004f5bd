"""The parts of `fitted`: its evidence, its signals and their fitting."""
