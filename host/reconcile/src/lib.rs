//! The normalising reconciler.
