//! The shape of a claim, which is the same in every language.

use crate::Claim;

const FIELDS: [&str; 4] = ["key", "parent", "sharedBy", "noun"];

/// The value of one of a claim's fields.
pub enum ClaimField<'a> {
    Text(&'a str),
    Null,
    /// The name of its type.
    Other(&'a str),
}

impl Claim {
    pub fn of_key(key: &str) -> Self {
        Self { key: key.to_owned(), parent: None, shared_by: None, noun: None }
    }

    /// From the fields of an object or a map. A null counts as absent.
    pub fn from_fields<'a>(fields: impl IntoIterator<Item = (&'a str, ClaimField<'a>)>) -> Result<Self, String> {
        let mut texts = [const { None }; FIELDS.len()];
        for (name, value) in fields {
            texts[Self::position_of(name)?] = match value {
                ClaimField::Text(text) => Some(text.to_owned()),
                ClaimField::Null => None,
                ClaimField::Other(found) => return Err(format!("a claim's `{name}` must be a string, got {found}")),
            };
        }
        let [key, parent, shared_by, noun] = texts;
        Ok(Self { key: key.ok_or("a claim needs the field `key`")?, parent, shared_by, noun })
    }

    pub fn check_field(name: &str) -> Result<(), String> {
        Self::position_of(name).map(drop)
    }

    fn position_of(name: &str) -> Result<usize, String> {
        let unknown = || format!("a claim has no field `{name:.64}`; the fields are {}", FIELDS.join(", "));
        FIELDS.iter().position(|field| *field == name).ok_or_else(unknown)
    }
}
