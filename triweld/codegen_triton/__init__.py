"""A group becomes Triton source, and a grouped program becomes a host function."""
