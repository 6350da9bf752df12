//! Every limit that witgate enforces, with its default.
