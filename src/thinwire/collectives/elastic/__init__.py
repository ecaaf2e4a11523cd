"""Exchanges among workers that come and go."""
