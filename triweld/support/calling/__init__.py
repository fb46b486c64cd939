"""Calling a program, whether it is evaluated, compiled or exported. It needs no `Program`."""
