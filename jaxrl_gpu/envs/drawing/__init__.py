"""Rendering: a canvas for simple shapes, and a camera for MuJoCo models."""
