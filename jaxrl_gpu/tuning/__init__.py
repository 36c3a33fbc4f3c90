"""Hyperparameter search: the space, the batches that trials train in, the study and its winner."""
