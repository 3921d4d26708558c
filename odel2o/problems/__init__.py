"""Objectives and task families."""
