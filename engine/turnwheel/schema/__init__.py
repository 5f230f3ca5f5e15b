"""The JSON Schemas of Python types, and the values behind them."""
