"""The functions and models that are timed, and their sizes."""
