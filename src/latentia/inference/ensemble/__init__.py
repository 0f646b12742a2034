"""The ensemble Kalman filter. An ensemble has one row per state and one column per member."""
