"""Reads the GPU's power, forecasts it, and asks for less speed ahead of a limit."""

from megaplug.energy.predictor import PowerPredictor
from megaplug.energy.throttler import PredictiveThrottler

__all__ = ["PowerPredictor", "PredictiveThrottler"]
