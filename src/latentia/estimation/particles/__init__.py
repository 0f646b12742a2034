"""Maximum likelihood for models whose likelihood is a particle estimate."""
