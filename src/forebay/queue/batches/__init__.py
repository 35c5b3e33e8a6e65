"""The record that Redis has of each batch: reading it, controlling it, and forecasting its end."""
