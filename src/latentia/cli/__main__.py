"""`python -m latentia.cli`."""

from latentia.cli import main

main()
