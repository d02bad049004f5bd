"""What each stage is made of. A step imports the science inside `build`, so that planning never loads torch."""
