"""The two pages of a bundle that people read: report.html, and the model card."""

from vlmfarm_engine.report.pages import MODEL_CARD, REPORT, thumbnail, write_report

__all__ = ["MODEL_CARD", "REPORT", "thumbnail", "write_report"]
