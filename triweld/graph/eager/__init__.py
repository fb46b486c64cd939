"""Binding a call's arguments, and evaluating a program op by op in torch."""
