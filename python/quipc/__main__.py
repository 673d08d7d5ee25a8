"""`python -m quipc`, which is how torchrun starts the command."""

from quipc._command.main import main

main()
