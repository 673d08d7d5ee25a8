"""`python -m quipc`, which is how torchrun starts the command."""

from quipc._native_tools import main

main()
