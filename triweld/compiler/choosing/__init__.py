"""The stage that chooses among the ways to run each region of a program."""
