"""Logging a run to experiment trackers: TensorBoard, MLflow and Weights & Biases.

tracker       the interface that each of them implements
tracking      chooses a run's trackers, and feeds them the loop's events
*_tracker     one module for each; it imports its library, so it is imported only if a run uses it
mlflow_store  where MLflow's records go
"""
