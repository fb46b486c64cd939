"""Looking at what the compiler does: reports, and checks against eager."""
