"""Traces functions, and reads their jaxprs."""
