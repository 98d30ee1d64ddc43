"""TensorFlow layers, losses, models and training. Nothing here imports Beam."""
