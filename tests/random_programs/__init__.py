"""Random programs, compared with eager. docs/development.md says how to run them."""
