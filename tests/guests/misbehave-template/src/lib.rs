//! A template for any kind that does what its `mode` parameter says.

witgate_sdk::template!(mischief::render, mischief::about());
