"""From a pipeline's blocks to XGBoost's matrices."""
