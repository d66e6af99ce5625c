"""The referee process: it runs the problem and gives the verdict, and never runs a solution."""
