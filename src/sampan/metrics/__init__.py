"""Metrics that accumulate over batches, and merge exactly."""

from sampan.metrics.classification import F1, Accuracy
from sampan.metrics.means import RMSE, Perplexity
from sampan.metrics.metric import Metric
from sampan.metrics.spans import SpanF1

__all__ = ["F1", "RMSE", "Accuracy", "Metric", "Perplexity", "SpanF1"]
