"""Random programs, compared with eager. docs/checking.md describes them."""
