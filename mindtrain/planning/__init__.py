"""Predicting memory, and finding settings that fit."""
