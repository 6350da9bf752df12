//! Reads the JSON of an AdmissionRequest.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, value::MapAccessDeserializer},
};
use witgate_semantics::request::Envelope;

use super::{InvalidReview, Review};

/// serde would take an array for a struct's fields in order.
pub(super) fn parse_object<'a, T: Deserialize<'a>>(part: &'static str, json: &'a str) -> Result<T, InvalidReview> {
    if !json.trim_start().starts_with('{') {
        return Err(InvalidReview::NotAnObject(part));
    }
    serde_json::from_str(json).map_err(|cause| InvalidReview::Json { part, cause })
}

/// Reads an AdmissionRequest where it stands in a larger document, so that its text is not scanned a second time.
impl<'de> Deserialize<'de> for Review {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(RequestVisitor)
    }
}

struct RequestVisitor;

impl<'de> de::Visitor<'de> for RequestVisitor {
    type Value = Review;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an AdmissionRequest")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, fields: A) -> Result<Review, A::Error> {
        Review::of_request(Envelope::deserialize(MapAccessDeserializer::new(fields))?).map_err(de::Error::custom)
    }
}
