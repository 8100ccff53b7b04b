"""Learners, metrics, calibration, model selection and distributed fits."""
