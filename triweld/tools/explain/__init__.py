"""`tw.explain`: a plan's report, as text, HTML and pictures."""
