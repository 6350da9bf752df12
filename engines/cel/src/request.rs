//! An admission request, as the variables that Kubernetes gives an expression.

use std::collections::BTreeMap;

use cel::common::types::{CelBool, CelNull, CelString};

use crate::value::{self, Json, Value};

pub struct Request {
    pub(crate) object: Value,
    pub(crate) old_object: Value,
    pub(crate) namespace_object: Value,
    /// The object, or for a deletion the old one.
    pub(crate) any_object: Value,
    /// All other fields.
    pub(crate) attributes: Value,
}

impl Request {
    pub(crate) fn parse(json: &str) -> serde_json::Result<Self> {
        let fields: BTreeMap<String, Json> = serde_json::from_str(json)?;
        let is_set = |value: &Value| {
            value.downcast_ref::<CelNull>().is_none()
                && value.downcast_ref::<CelString>().is_none_or(|text| !text.is_empty())
        };
        let mut fields: BTreeMap<_, _> =
            fields.into_iter().map(|(name, Json(value))| (name, value)).filter(|(_, value)| is_set(value)).collect();
        let [object, old_object, namespace_object] =
            ["object", "oldObject", "namespaceObject"].map(|name| fields.remove(name));
        fields.remove("_unstable");

        // The API server always sets these, and a review of a file may lack them.
        let operation = fields.entry("operation".into()).or_insert_with(|| value::string(""));
        let is_deletion = operation.equals(&CelString::from("DELETE"));
        fields.entry("userInfo".into()).or_insert_with(|| value::map([]));
        fields.entry("dryRun".into()).or_insert_with(|| Box::new(CelBool::from(false)));

        let (object, old_object) = if is_deletion { (None, old_object.or(object)) } else { (object, old_object) };
        let any_object = if is_deletion { old_object.clone() } else { object.clone() };
        let [object, old_object, namespace_object, any_object] =
            [object, old_object, namespace_object, any_object].map(|found| found.unwrap_or_else(value::null));
        Ok(Self { object, old_object, namespace_object, any_object, attributes: value::map(fields) })
    }
}
