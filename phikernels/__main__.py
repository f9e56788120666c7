"""`python -m phikernels`."""

from phikernels.cli import main

if __name__ == "__main__":
    main(prog_name="phikernels")
