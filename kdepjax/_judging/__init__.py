"""Verdicts on generative models, samplers and forecasts."""
