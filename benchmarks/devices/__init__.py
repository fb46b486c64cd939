"""What each kind of device gives the harness: its rows and contenders, its timer and its goals."""
