"""The compliance report: one page that loads nothing, with its figures in JSON and CSV beside it."""
