//! The CRD types and the one model behind them.
