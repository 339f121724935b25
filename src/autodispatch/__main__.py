"""`python -m autodispatch` is the `autodispatch` command."""

from autodispatch._cli import main

if __name__ == "__main__":
    main()
