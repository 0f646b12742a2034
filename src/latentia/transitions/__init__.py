"""Initial distributions and transition models of discrete hidden states. `base.py` explains how to add one."""
