"""Submission through a Kaggle notebook, for competitions whose test file is hidden."""
