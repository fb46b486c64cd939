"""`tw.export`: a program as a standalone Python module."""
