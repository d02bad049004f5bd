"""One module a stage. Each imports the science inside `build`, so that planning never loads torch."""
