"""Hooks for workers that come and go."""
