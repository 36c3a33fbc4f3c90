"""Decides which work is unrolled and which stays a loop, before any is expanded."""
