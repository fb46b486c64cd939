"""Scheduling: a config for each kernel of a grouped program."""
