"""The docs' tables and plots, made from the recorded results."""
