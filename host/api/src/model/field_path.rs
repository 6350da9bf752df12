use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Names fields of an object, as in `spec.containers[name=web].image` or `metadata.labels["example.com/tier"]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FieldPath(pub Vec<Segment>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Segment {
    Key(String),
    Index(usize),
    /// The items of a list whose `field` has `value`.
    Item {
        field: String,
        value: String,
    },
    /// Every item of a list.
    Every,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(r#"{0:?} is not a field path such as spec.containers[name=web].image or metadata.labels["example.com/tier"]"#)]
pub struct InvalidPath(String);

impl FieldPath {
    pub fn keys(keys: &[&str]) -> Self {
        Self(keys.iter().map(|key| Segment::Key((*key).to_owned())).collect())
    }

    pub fn join(&self, segment: Segment) -> Self {
        Self(self.0.iter().cloned().chain([segment]).collect())
    }

    /// Whether `other` is this field or lies inside it.
    pub fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }

    /// The fields of `object` that it names, each by keys and indices alone.
    pub fn find<'a>(&self, object: &'a Value) -> Vec<(Self, &'a Value)> {
        self.0.iter().fold(vec![(Self::default(), object)], |found, segment| {
            let inside = |(path, value): (Self, &'a Value)| {
                segment.select(value).into_iter().map(move |(step, child)| (path.join(step), child))
            };
            found.into_iter().flat_map(inside).collect()
        })
    }

    /// A path of keys and indices as a JSON Pointer.
    pub fn pointer(&self) -> String {
        let token = |segment: &Segment| match segment {
            Segment::Key(key) => format!("/{}", key.replace('~', "~0").replace('/', "~1")),
            Segment::Index(index) => format!("/{index}"),
            Segment::Item { .. } | Segment::Every => "/-".to_owned(),
        };
        self.0.iter().map(token).collect()
    }
}

impl Segment {
    /// The children of `parent` that it names, each with its key or index.
    pub fn select<'a>(&self, parent: &'a Value) -> Vec<(Self, &'a Value)> {
        let items = parent.as_array().into_iter().flatten().enumerate().map(|(index, item)| (Self::Index(index), item));
        match self {
            Self::Key(key) => parent.get(key).map(|child| (self.clone(), child)).into_iter().collect(),
            Self::Index(index) => parent.get(index).map(|child| (self.clone(), child)).into_iter().collect(),
            Self::Every => items.collect(),
            Self::Item { field, value } => {
                let reads_as_value = |found: &Value| match found {
                    Value::String(text) => text == value,
                    other => value.parse::<Value>().is_ok_and(|value| value == *other),
                };
                items.filter(|(_, item)| item.get(field).is_some_and(reads_as_value)).collect()
            }
        }
    }

    /// What follows a `[`: the segment, and the text after its `]`.
    pub fn bracketed(text: &str) -> Option<(Self, &str)> {
        if text.starts_with('"') {
            let mut quoted = serde_json::Deserializer::from_str(text).into_iter::<String>();
            let key = quoted.next()?.ok()?;
            return Some((Self::Key(key), text[quoted.byte_offset()..].strip_prefix(']')?));
        }
        let (inside, rest) = text.split_once(']')?;
        let segment = match inside.split_once('=') {
            Some(("", _)) => return None,
            Some((field, value)) => Self::Item { field: field.to_owned(), value: value.to_owned() },
            None if inside == "*" => Self::Every,
            None => Self::Index(inside.parse().ok()?),
        };
        Some((segment, rest))
    }
}

fn is_plain(key: &str) -> bool {
    !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_/$".contains(c))
}

impl FromStr for FieldPath {
    type Err = InvalidPath;

    fn from_str(text: &str) -> Result<Self, InvalidPath> {
        let invalid = || InvalidPath(text.to_owned());
        let dotted = if text.starts_with(['.', '[']) { text.to_owned() } else { format!(".{text}") };
        let (mut rest, mut segments) = (dotted.as_str(), Vec::new());
        while !rest.is_empty() {
            let segment;
            (segment, rest) = match rest.strip_prefix('.') {
                Some(after) => {
                    let (key, after) = after.split_at(after.find(['.', '[']).unwrap_or(after.len()));
                    is_plain(key).then(|| (Segment::Key(key.to_owned()), after))
                }
                None => rest.strip_prefix('[').and_then(Segment::bracketed),
            }
            .ok_or_else(invalid)?;
            segments.push(segment);
        }
        Ok(Self(segments))
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(position, segment)| match segment {
            Segment::Key(key) if !is_plain(key) => write!(f, "[{}]", Value::from(key.as_str())),
            Segment::Key(key) if position == 0 => f.write_str(key),
            Segment::Key(key) => write!(f, ".{key}"),
            Segment::Index(index) => write!(f, "[{index}]"),
            Segment::Item { field, value } => write!(f, "[{field}={value}]"),
            Segment::Every => f.write_str("[*]"),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_prints_as_it_was_written() {
        for text in ["spec.replicas", r#"metadata.labels["a.b/\"c]"]"#, "spec.containers[name=web].ports[0]", "a[*].b"]
        {
            assert_eq!(text.parse::<FieldPath>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_malformed_path_is_refused_with_an_example() {
        for text in ["", ".", "a..b", "a[", "a[x]", "a[=b]", r#"a["b]"#, "a[0]b", "a.*", "a b"] {
            assert!(text.parse::<FieldPath>().unwrap_err().to_string().contains("such as"), "{text}");
        }
    }

    #[test]
    fn items_are_found_by_index_by_field_or_all_at_once() {
        let object = json!({"ports": [{"port": 80, "name": "a/b"}, {"port": 443}]});
        let found = |text: &str| -> Vec<_> {
            text.parse::<FieldPath>().unwrap().find(&object).iter().map(|(path, _)| path.pointer()).collect()
        };
        assert_eq!(found("ports[port=443].port"), ["/ports/1/port"]);
        assert_eq!(found("ports[name=a/b]"), ["/ports/0"]);
        assert_eq!(found(".ports[*].port"), ["/ports/0/port", "/ports/1/port"]);
        assert!(found("ports[1].name").is_empty());
    }
}
