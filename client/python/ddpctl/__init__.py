"""Helpers for training PyTorch models with ddpctl."""

from ddpctl._export import export

__all__ = ["export"]
