"""Turns a rule on one array into a transformation on trees."""
