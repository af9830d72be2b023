"""Finds the operator and source line at which two runs diverge, from their operator logs."""
