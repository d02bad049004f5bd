"""`python -m tokengraft.cli`."""

from tokengraft.cli.main import main

main()
