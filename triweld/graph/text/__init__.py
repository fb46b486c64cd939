"""The text form of a program, and the saved file that holds it."""
