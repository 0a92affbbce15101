"""Choosing a network's tactics, and planning its memory and its waits."""
