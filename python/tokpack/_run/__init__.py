"""Runs that are planned in tokens and stages."""
