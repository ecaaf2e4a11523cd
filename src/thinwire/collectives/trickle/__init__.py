"""Trickle: machines take their own steps, and share part of what they learn in the background."""
