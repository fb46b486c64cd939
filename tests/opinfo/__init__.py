"""torch's OpInfo database, run through the backend. `python -m tests.opinfo --help` says how."""
