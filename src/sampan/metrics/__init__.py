"""Metrics that accumulate over batches, and merge exactly."""

from sampan.metrics.classification import F1, Accuracy, Perplexity, SpanF1
from sampan.metrics.metric import RMSE, Metric

__all__ = ["F1", "RMSE", "Accuracy", "Metric", "Perplexity", "SpanF1"]
