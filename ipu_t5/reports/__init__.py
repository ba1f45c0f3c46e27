"""Recording what a run does, and showing it: as tables, curves, a web page and a model card."""
