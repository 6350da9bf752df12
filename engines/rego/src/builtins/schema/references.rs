//! What each `$ref` of a schema points at. Nothing outside the schema is ever fetched.

use std::collections::BTreeMap;

use witgate_engine_kit::go::url::{self, Colons, Url};

use super::{entries, items};
use crate::value::Value;

#[derive(Default)]
pub(super) struct References {
    /// The whole schema, and the parts that have an ID, by their URLs.
    documents: BTreeMap<String, Value>,
    /// The URL of each `$ref`, by the bits of the object that holds it.
    urls: BTreeMap<u64, String>,
}

pub(super) enum Unresolved {
    /// OPA would fetch it.
    Remote,
    Invalid(String),
}

impl References {
    pub(super) fn of(root: Value) -> Result<Self, String> {
        let mut references = Self::default();
        references.gather(root, "")?;
        references.documents.insert(String::new(), root);
        Ok(references)
    }

    fn gather(&mut self, schema: Value, base: &str) -> Result<(), String> {
        let id = schema.field("id").or(schema.field("$id")).and_then(Value::as_str).map(|id| resolve(base, id));
        if let Some(id) = &id
            && self.documents.insert(id.clone(), schema).is_some()
        {
            return Err(format!("Reference already exists: {id:?}"));
        }
        let base = id.as_deref().unwrap_or(base);
        if let Some(reference) = schema.field("$ref").and_then(Value::as_str) {
            self.urls.insert(schema.bits(), resolve(base, reference));
        }
        items(Some(&schema)).iter().try_for_each(|item| self.gather(*item, base))?;
        entries(Some(&schema)).try_for_each(|(keyword, value)| match keyword {
            "const" | "enum" => Ok(()),
            // Their keys are no keywords.
            "properties" | "patternProperties" | "dependencies" => {
                entries(Some(&value)).try_for_each(|(_, inner)| self.gather(inner, base))
            }
            _ => self.gather(value, base),
        })
    }

    /// None for a schema without `$ref`.
    pub(super) fn target(&self, schema: Value) -> Option<Result<Value, Unresolved>> {
        let own = || schema.field("$ref")?.as_str();
        Some(self.find(self.urls.get(&schema.bits()).map(String::as_str).or_else(own)?))
    }

    fn find(&self, url: &str) -> Result<Value, Unresolved> {
        if let Some(named) = self.documents.get(url) {
            return Ok(*named);
        }
        let (address, fragment) = url.split_once('#').unwrap_or((url, ""));
        let Some(document) = self.documents.get(address) else {
            let invalid = || Unresolved::Invalid(format!("Reference {url} must be canonical"));
            return Err(if has_scheme(address) { Unresolved::Remote } else { invalid() });
        };
        let pointer = url::unescape_query(&fragment.replace('+', "%2B"));
        let pointer = pointer.map_err(|error| Unresolved::Invalid(error.to_string()))?;
        let mut steps = pointer.strip_prefix('/').into_iter().flat_map(|steps| steps.split('/'));
        steps.try_fold(*document, |outer, step| {
            let key = step.replace("~1", "/").replace("~0", "~");
            let inner = outer.field(&key).or_else(|| outer.as_array()?.get(key.parse::<usize>().ok()?));
            inner.copied().ok_or_else(|| Unresolved::Invalid(format!("Object has no key '{key}'")))
        })
    }
}

fn has_scheme(url: &str) -> bool {
    Url::parse(url, Colons::Any).is_ok_and(|url| !url.scheme.is_empty())
}

/// RFC 3986's resolution of a reference. An empty fragment is left out.
fn resolve(base: &str, reference: &str) -> String {
    let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
    let base = base.split_once('#').map_or(base, |(address, _)| address);
    let after_scheme = base.find("://").map_or(0, |at| at + 3);
    let (origin, path) = base.split_at(base[after_scheme..].find('/').map_or(base.len(), |at| after_scheme + at));
    let address = if address.is_empty() {
        base.to_owned()
    } else if has_scheme(address) {
        address.to_owned()
    } else if let Some(host_and_path) = address.strip_prefix("//") {
        [&base[..after_scheme], host_and_path].concat()
    } else {
        let folder = path.rsplit_once('/').filter(|_| !address.starts_with('/')).map_or("", |(folder, _)| folder);
        let mut segments = Vec::new();
        for segment in folder.split('/').skip(1).chain(address.strip_prefix('/').unwrap_or(address).split('/')) {
            match segment {
                "." => {}
                ".." => _ = segments.pop(),
                _ => segments.push(segment),
            }
        }
        format!("{origin}/{}", segments.join("/"))
    };
    if fragment.is_empty() { address } else { format!("{address}#{fragment}") }
}
