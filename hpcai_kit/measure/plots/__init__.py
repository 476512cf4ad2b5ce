"""Plots of one run, and the style that all plots share."""
