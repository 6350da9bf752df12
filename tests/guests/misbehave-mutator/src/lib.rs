//! As `misbehave`, but declared to mutate.

witgate_sdk::policy!(mischief::review, mischief::about().mutates());
