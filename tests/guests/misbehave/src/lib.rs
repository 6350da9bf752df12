//! A policy for any kind that does what its `mode` parameter says.

witgate_sdk::policy!(mischief::review, mischief::about());
