"""Trainers, and the run loop that they share."""
